from guard.verification.trees.forest import Tail as Tail
