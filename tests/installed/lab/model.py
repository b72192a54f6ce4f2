BRANCH = "installed"
