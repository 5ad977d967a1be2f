"""Ways to run one member's program for many members. Everything that exists to please a compiler is here."""
