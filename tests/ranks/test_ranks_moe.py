"""`moe` and `moe_all_reduce` on a group."""

import random

import pytest
import torch
from support import data, moe
from support.moe import BF16, FP64

import distmm

SIZES = 3, 136, 72  # a rank's experts, H and I


def layers(world, rng, name, sizes=SIZES, **options):
    """The whole layer, and each rank's share."""
    experts, *sides = sizes
    whole = moe.random_layer(
        rng, name, (world.size * experts, *sides), BF16, world.device, **options
    )
    return whole, [whole.share(rank * experts, experts) for rank in range(world.size)]


def tokens_of(world, rng, counts, choices=None, top_k=4, sizes=SIZES, **options):
    choices = choices or range(-1, world.size * sizes[0])
    each = (counts * world.size)[: world.size]
    return [
        moe.random_tokens(rng, n, top_k, sizes[1], choices, BF16, world.device, **options)
        for n in each
    ]


def run(world, function, arguments):
    """Ranks' kernels may differ here, and one thread can't load any while its first rank waits."""
    if len(world.groups) > 1:
        world.each(lambda g: g.prepare(function, group=g, **arguments(g.rank)))
    return world.run(lambda g: function(group=g, **arguments(g.rank)))


def check_moe(world, rng, name, counts, choices=None, sizes=SIZES, **options):
    whole, shares = layers(world, rng, name, sizes, **options)
    tokens, most = tokens_of(world, rng, counts, choices, sizes=sizes), {}
    if len(counts) > 1:
        most["max_tokens"] = max(counts) + rng.choice([0, 5])
    for rank, result in run(
        world, distmm.moe, lambda r: tokens[r] | shares[r].given | most
    ).items():
        moe.assert_right(result, moe.promised(tokens[rank], whole), whole)


@pytest.mark.sample
@pytest.mark.parametrize("pushed", [True, False])
def test_tokens_reach_their_experts(world, force, pushed):
    force(packets=pushed)
    rng = random.Random(0)
    check_moe(world, rng, "relu", [70])
    check_moe(world, rng, "swiglu", [33, 0, 150])
    check_moe(world, rng, "swiglu", [1, 40], fp8="blocks", sizes=(2, 264, 128))


def test_every_token_picks_the_same_experts(world, force):
    force(packets=False)
    check_moe(world, random.Random(0), "relu", [150], [world.size * SIZES[0] - 1] * 3 + [1])
    check_moe(world, random.Random(1), "relu", [5], [-1])
    check_moe(world, random.Random(2), "relu", [0])


@pytest.mark.gpu
def test_a_large_call(world):
    check_moe(world, random.Random(0), "relu", [1100, 700], sizes=(5, 1024, 256))


def test_a_bad_id_spoils_only_its_own_token(world):
    rng = random.Random(0)
    (whole, shares), tokens = layers(world, rng, "relu"), tokens_of(world, rng, [6])
    tokens[0]["expert_ids"][2, 1] = world.size * SIZES[0]
    for rank, result in run(world, distmm.moe, lambda r: tokens[r] | shares[r].given).items():
        expected = moe.promised(tokens[rank], whole)
        expected[2] += torch.nan if rank == 0 else 0
        moe.assert_right(result, expected, whole)


def test_a_tokens_bits_depend_on_no_other_token_or_rank(new_world):
    with new_world(batch_invariant=True) as world:
        rng = random.Random(0)
        (whole, shares), tokens = layers(world, rng, "swiglu"), tokens_of(world, rng, [90])
        for rank, own in enumerate(tokens):
            own["x"] = data.normal(own["x"].shape, BF16, rank).to(world.device)
        results = run(world, distmm.moe, lambda r: tokens[r] | shares[r].given)
        few = [{name: x[7:9] for name, x in own.items()} for own in tokens]
        for rank, result in run(world, distmm.moe, lambda r: few[r] | shares[r].given).items():
            data.assert_same(result, results[rank][7:9])
            if world.device.type == "cuda":  # where every call is invariant
                data.assert_same(result, distmm.moe(**few[rank], **whole.given))


def shares_of_inner(world, whole):
    """Each rank's slice of every expert, for an activation with no gate."""
    shares = []
    for rank in range(world.size):
        own = [dict(part) for part in whole]
        for part in own:
            for name, dim in (("w_in", 2), ("w_out", 1), ("bias_in", 1)):
                part[name] = part[name].tensor_split(world.size, dim)[rank]
            if rank:
                del part["bias_out"]
        shares.append(moe.Layer(*own))
    return shares


@pytest.mark.sample
@pytest.mark.parametrize(("count", "packets"), [(1, None), (37, False), (1000, None)])
@pytest.mark.parametrize("split", ["experts", "inner"])
def test_all_reduce(world, force, split, count, packets):
    force(packets=packets)
    rng = random.Random(count)
    whole, shares = layers(world, rng, "relu", biased=True)
    shares = shares if split == "experts" else shares_of_inner(world, whole)
    firsts = [rank * SIZES[0] * (split == "experts") for rank in range(world.size)]
    tokens = tokens_of(world, rng, [count], range(-1, world.size * SIZES[0] + 2))[0]
    ids, expected = tokens["expert_ids"], 0
    for share, first in zip(shares, firsts, strict=True):
        expected += moe.promised(tokens | {"expert_ids": ids - first}, share).to(BF16).float()
    results = run(
        world,
        distmm.moe_all_reduce,
        lambda r: tokens | shares[r].given | {"first_expert": firsts[r]},
    )
    for result in results.values():
        data.assert_same(result, expected.to(BF16))


def test_an_all_reduce_keeps_every_bit_of_a_float64(world):
    """Half of this number is all ones, which a packet can't carry."""
    x = torch.full((3, 8), 1 - 2**-53, dtype=FP64, device=world.device)
    eye, ids = torch.eye(8).to(x)[None], torch.zeros_like(x[:, :1], dtype=torch.int64)

    def call(group):
        named = {"activation": "relu", "first_expert": group.rank}
        return distmm.moe_all_reduce(
            x, ids, torch.ones_like(ids).double(), eye, eye, group, **named
        )

    for result in world.run(call).values():
        data.assert_same(result, x)


def backward(world, function, givens, arriving):
    """One thread's backward pass would wait for its other ranks, so it calls the operator."""
    if len(world.groups) == 1:
        return world.run(
            lambda g: moe.gradients(
                lambda x: function(**x, group=g), givens[g.rank], arriving[g.rank]
            )
        )
    name = "moe_backward_exchanging" if function is distmm.moe else "moe_all_reduce_backward"
    flags = {"scale_in": None, "scale_out": None, "wanted": [True] * 4, "transposed": [False] * 2}

    def step(group):
        own = givens[group.rank] | flags | {"arriving": arriving[group.rank]}
        found = getattr(torch.ops.distmm, name)(group_name=group.name, **own)
        return dict(zip(moe.LEAVES, found, strict=True))

    return world.run(step)


def check_gradients(world, counts, choices=None):
    rng, experts = random.Random(0), SIZES[0]
    whole, shares = layers(world, rng, "swiglu", biased=True, layout="dense")
    tokens = tokens_of(world, rng, counts, choices, layout="dense")
    for own in tokens:
        own["expert_weights"] = own["expert_weights"].float()
    arriving = [data.integers(x["x"].shape, BF16, i).to(world.device) for i, x in enumerate(tokens)]
    truth = moe.gradients(moe.by_loop, moe.joined(tokens) | whole.given, torch.cat(arriving), FP64)
    givens = [
        x | y.given | {"max_tokens": max(counts)} for x, y in zip(tokens, shares, strict=True)
    ]
    results, lengths = backward(world, distmm.moe, givens, arriving), [*map(len, arriving)]
    for rank, found in results.items():
        own = {n: x.split(experts if n in moe.EXPERTS else lengths)[rank] for n, x in truth.items()}
        moe.assert_gradients(found, own, BF16)
    data.assert_same(backward(world, distmm.moe, givens, arriving), results)


@pytest.mark.sample
def test_gradients(world, force):
    check_gradients(world, [40])
    force(packets=False)
    check_gradients(world, [90, 0, 7], [0, 0, 2, -1])  # the other ranks' experts get nothing


def test_the_gradients_of_an_all_reduce_are_whole(world):
    rng, experts = random.Random(0), SIZES[0]
    whole, shares = layers(world, rng, "swiglu", biased=True, layout="dense")
    tokens = tokens_of(world, rng, [30], layout="dense")[0]
    arriving = data.integers(tokens["x"].shape, BF16, 0).to(world.device)
    truth = moe.gradients(moe.by_loop, tokens | whole.given, arriving, FP64)
    givens = [tokens | x.given | {"first_expert": r * experts} for r, x in enumerate(shares)]
    for rank, found in backward(
        world, distmm.moe_all_reduce, givens, [arriving] * world.size
    ).items():
        own = {n: x.split(experts)[rank] if n in moe.EXPERTS else x for n, x in truth.items()}
        moe.assert_gradients(found, own, BF16)


@pytest.mark.gpu
def test_a_limit_on_the_workspace_holds_for_any_routing(new_world):
    with new_world(max_workspace_bytes=2 << 20) as world:
        check_moe(world, random.Random(0), "relu", [1500, 20], [0, 1])
        check_gradients(world, [1500])
        assert all(group.workspace_bytes <= 2 << 20 for group in world.groups)


@pytest.mark.gpu
@pytest.mark.parametrize("function", [distmm.moe, distmm.moe_all_reduce], ids=lambda f: f.__name__)
def test_a_prepared_call_is_captured_at_any_smaller_size(new_world, function):
    with new_world() as world:
        rng = random.Random(0)
        (_, shares), tokens = (
            layers(world, rng, "relu"),
            tokens_of(world, rng, [300], layout="dense"),
        )
        tokens = tokens if function is distmm.moe else tokens[:1] * world.size

        def arguments(group, count):
            own = {name: x[:count] for name, x in tokens[group.rank].items()}
            return own | shares[group.rank].given | {"group": group}

        needed = world.each(lambda g: g.workspace_needed(function, **arguments(g, 300)))
        world.run(lambda g: g.prepare(function, **arguments(g, 300)))

        def capture(group):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=getattr(group, "stream", None)):
                return graph, function(**arguments(group, 77))

        graphs = world.each(capture)
        for _ in range(3):
            for own in tokens:
                own["expert_ids"].copy_(own["expert_ids"].roll(5, 0))
            world.run(lambda g: graphs[g.rank][0].replay())
            for rank, result in world.run(lambda g: function(**arguments(g, 77))).items():
                data.assert_same(graphs[rank][1], result)
        assert world.each(lambda g: g.workspace_bytes) == needed


def test_different_numbers_of_tokens_need_max_tokens(new_world):
    with new_world() as world:
        if world.size == 1:
            pytest.skip("one rank can't differ")
        rng = random.Random(0)
        (_, shares), tokens = layers(world, rng, "relu"), tokens_of(world, rng, [5, 4])
        run(world, distmm.moe, lambda r: tokens[r] | shares[r].given | {"max_tokens": 5})
        with pytest.raises(distmm.MismatchError, match="differ in max_tokens"):
            world.run(lambda g: distmm.moe(**tokens[g.rank], **shares[g.rank].given, group=g))
        world.settle()
        for group in world.groups:
            with pytest.raises(distmm.MismatchError):
                group.check()
