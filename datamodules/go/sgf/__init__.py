"""KataGo's rows from game records. No torch is imported."""
