"""The rule's arguments, variants, gates and states, for both its chunked and recurrent form."""
