"""An index in memory. The folder and the mirror of a database search one too."""
