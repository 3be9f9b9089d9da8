from guard.verification.trees.forest import Layout as Layout
