"""The commands that look after an installation: users, pools, secrets, bundles, settings and the database."""
