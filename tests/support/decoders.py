"""Small layers of the two kinds that the suite `whole-layer` times."""

from distmm.bench.decoder import Share

DENSE = Share("dense", 64, heads=4, kv_heads=2, inner=96, head=16)
WITH_EXPERTS = DENSE._replace(name="experts", inner=32, experts=4, top_k=2, norms_heads=True)
