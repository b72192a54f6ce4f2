"""What people and tasks read and do, written once for the API, the UI and the commands.

It is their only way into the store. Lookups, their errors, and what a user's rights let them see are all here.
"""
