from selfright.cache.pool import Pool


def test_a_limit_on_idle_slots_stops_growth_but_not_sharing_or_live_sequences():
    pool, used = Pool(1000, most_idle=4), set()
    opening = pool.take()
    pool.publish(opening, b"opening")
    pool.drop(opening)
    for row in range(100):
        assert pool.find(b"opening") == opening
        pool.hold(opening)
        used.add(slot := pool.take())
        pool.publish(slot, b"%d" % row)
        pool.drop(slot)
        pool.drop(opening)
    assert len(used) == 5
    held = [pool.take() for _ in range(1000)]
    pool.audit(held)
