from guard.verification.trees.walk import SplitTable

Ways = SplitTable
