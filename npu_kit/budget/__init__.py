"""The float64 reference, its per-element error budget, and the judgement of a result against them."""
