"""`cubek.tune`: the whole loop for one model, judged by that model's own time."""
