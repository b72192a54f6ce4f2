"""The paths by which people log in, and which therefore need no token."""

LOGIN_PAGE = "/login"
SIGN_ON = "/login/sso"
CALLBACK = "/login/callback"
COMMAND_PAGE = "/login/command"
LOGIN_PATHS = (LOGIN_PAGE, SIGN_ON, CALLBACK, COMMAND_PAGE, "/auth/token", "/auth/token/methods", "/auth/token/command")
