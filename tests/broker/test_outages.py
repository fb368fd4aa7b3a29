"""Which expired leases a worker may act on after an outage of Redis."""

from unspool.broker.worker.outages import Outages


def test_only_leases_that_ran_out_during_a_gap_are_spared():
    outages = Outages(lease=1000)
    outages.update(10_000)
    assert outages.requeue_up_to() == 10_500  # even if the claim reaches Redis much later

    for now in range(15_000, 16_001, 250):
        outages.update(now)
        assert outages.requeue_up_to() == 10_000
    outages.update(16_250)
    assert outages.requeue_up_to() == 16_750

    for now in range(17_000, 30_000, 600):  # nothing but gaps
        outages.update(now)
        assert outages.requeue_up_to() > now - 2500
