"""KataGo's pipeline around training: exports, its training folders, and the self-play loop."""
