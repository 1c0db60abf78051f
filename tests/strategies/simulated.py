from emulator.strategies.simulate import simulate
from tests.oracles.fake_ranks import PRODUCTS, Sent


def collectives(job):
    """What one simulated step sends, in the order of issue, as `CollectiveLog` would log it."""
    sent, products = [], 0
    for span in simulate(job).spans:
        if span.launch and span.resource == "host":
            products += sum(each.kind in PRODUCTS for each in span.launch.segment.primitives)
        elif span.bytes and not span.name.startswith("host to"):
            sent.append(Sent(span.name, round(span.bytes), products))
    return sent
