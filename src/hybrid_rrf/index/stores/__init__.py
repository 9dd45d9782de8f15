"""Where an index keeps its chunks. `protocol.py` says what each store must do."""
