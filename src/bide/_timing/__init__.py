"""How long to wait: schedules, hints from servers, and the decision to go on."""
