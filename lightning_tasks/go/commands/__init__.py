"""KataGo's pipeline around training: shuffling, its training folders, exports, matches and the self-play loop."""
