"""For libraries that hard-code their list of devices. Nothing imports these but the user."""
