use super::*;

fn id(index: usize) -> RailId {
    RailId::new(index).unwrap()
}

fn joined(speeds_mbps: &[u32]) -> Stripe {
    let mut stripe = Stripe::default();
    for (rail, &speed) in speeds_mbps.iter().enumerate() {
        stripe.handle_link_joined(id(rail), speed);
    }
    stripe
}

#[test]
fn a_short_message_avoids_a_slow_rail_although_the_round_trip_hides_it() {
    const LEN: usize = 8 << 10;
    let (mut stripe, mut now, mut on_slow) = (joined(&[10_000; 2]), 0, 0);
    for _ in 0..100 {
        let (start, mut pieces) = (Duration::from_micros(now), [0; 2]);
        for _ in 0..3 {
            let rail = stripe.choose(RailSet(0b11), LEN, start).unwrap().index();
            stripe.handle_posted(id(rail), LEN, Some(start));
            pieces[rail] += 1;
        }
        for (rail, micros) in [(0, 3), (1, 24)] {
            for piece in 1..=pieces[rail] {
                let reported = start + Duration::from_micros(40 + piece * micros);
                stripe.handle_progress(
                    id(rail),
                    stripe.gauges[id(rail)].landed + LEN as u64,
                    reported,
                );
            }
        }
        (now, on_slow) = (now + 200, on_slow + pieces[1]);
    }
    assert!(on_slow < 10, "{on_slow}");
}

/// GPU memory is never sent eagerly, so even its shortest messages are pieces.
#[test]
fn a_rail_is_not_judged_by_pieces_of_a_few_bytes() {
    let (mut stripe, mut now) = (joined(&[10_000; 2]), 0);
    run(&mut stripe, &mut now, [100, 100], 1000);
    for _ in 0..1000 {
        stripe.handle_posted(id(1), 8, Some(Duration::from_micros(now)));
        now += 5000;
        stripe.handle_progress(id(1), stripe.gauges[id(1)].landed + 8, Duration::from_micros(now));
    }
    let [_, share] = run(&mut stripe, &mut now, [100, 100], 100);
    assert!(share > 40, "{share}");
}

/// Runs `pieces` pieces, 32 at a time, over rails that take `micros` for each. Returns the
/// number that each rail carried.
fn run(stripe: &mut Stripe, now: &mut u64, micros: [u64; 2], pieces: usize) -> [usize; 2] {
    const LEN: usize = 128 << 10;
    let (mut carried, mut due) = ([0; 2], [Vec::new(), Vec::new()]);
    while carried[0] + carried[1] < pieces || due.iter().any(|due| !due.is_empty()) {
        let time = Duration::from_micros(*now);
        for (rail, due) in due.iter_mut().enumerate() {
            if due.first().is_some_and(|at| *at <= *now) {
                due.remove(0);
                stripe.handle_progress(id(rail), stripe.gauges[id(rail)].landed + LEN as u64, time);
            }
        }
        while due[0].len() + due[1].len() < 32 && carried[0] + carried[1] < pieces {
            let Some(rail) = stripe.choose(RailSet(0b11), LEN, time).map(RailId::index) else {
                break;
            };
            stripe.handle_posted(id(rail), LEN, Some(time));
            due[rail].push(*due[rail].last().unwrap_or(now) + micros[rail]);
            carried[rail] += 1;
        }
        *now += 50;
    }
    carried
}

#[test]
fn shares_follow_the_speeds_even_when_they_swap() {
    let (mut stripe, mut now) = (joined(&[10_000; 2]), 0);
    let [fast, _] = run(&mut stripe, &mut now, [100, 400], 5000);
    assert!((3900..4100).contains(&fast), "{fast}");
    let [slow, _] = run(&mut stripe, &mut now, [400, 100], 5000);
    assert!((900..1200).contains(&slow), "{slow}");
}

/// The streams of a TCP link share its rate, so the pieces that they began together end together.
#[test]
fn a_slow_rail_is_judged_rightly_although_its_pieces_land_in_bunches() {
    const LEN: usize = 128 << 10;
    const GAPS_MILLIS: [u64; 4] = [280, 40, 40, 40];
    let (mut stripe, mut now) = (joined(&[10_000]), Duration::ZERO);
    let true_rate = LEN as f64 / 0.1;
    stripe.handle_posted(id(0), 100 * LEN, Some(now));
    for (pieces, gap) in (1..100).zip(GAPS_MILLIS.into_iter().cycle()) {
        now += Duration::from_millis(gap);
        stripe.handle_progress(id(0), pieces * LEN as u64, now);
        let ratio = stripe.gauges[id(0)].rate().unwrap() / true_rate;
        assert!(pieces < 16 || (0.75..1.25).contains(&ratio), "{ratio} after {pieces} pieces");
    }
}

#[test]
fn a_timeout_on_the_fast_rail_does_not_load_the_slow_one_with_seconds_of_work() {
    const LEN: usize = 128 << 10;
    let (mut stripe, mut now) = (joined(&[10_000; 2]), 0);
    run(&mut stripe, &mut now, [10_000, 100_000], 200);
    stripe.handle_posted(id(0), LEN, Some(Duration::from_micros(now)));
    let late = Duration::from_micros(now + 200_000);
    stripe.handle_progress(id(0), stripe.gauges[id(0)].posted, late);
    let mut on_slow = 0;
    while let Some(rail) = stripe.choose(RailSet(0b11), LEN, late) {
        stripe.handle_posted(rail, LEN, Some(late));
        on_slow += rail.index();
    }
    assert!(on_slow < 10, "{on_slow} pieces of 0.1 s each");
}

/// Sends short messages one at a time over four rails, of which the last has a quarter of the speed.
struct PingPong {
    stripe: Stripe,
    now: Duration,
}

impl PingPong {
    const SPEEDS_MBPS: [u32; 4] = [20_000, 20_000, 20_000, 5_000];
    const PIECE: usize = 8 << 10;
    const ROUND_TRIP: Duration = Duration::from_micros(8);

    fn new(advertised_mbps: [u32; 4]) -> Self {
        Self { stripe: joined(&advertised_mbps), now: Duration::from_secs(1) }
    }

    /// Sends `messages` of four pieces, whose reports on each rail are late by its `delays`, in
    /// microseconds. Returns the number of pieces that each rail carried.
    fn send(&mut self, messages: usize, delays: [u64; 4]) -> [usize; 4] {
        let mut carried = [0; 4];
        for _ in 0..messages {
            let (start, mut pieces) = (self.now, [0; 4]);
            for _ in 0..4 {
                let rail = self.stripe.choose(RailSet(0b1111), Self::PIECE, start).unwrap().index();
                self.stripe.handle_posted(id(rail), Self::PIECE, Some(start));
                pieces[rail] += 1;
            }
            for rail in 0..4 {
                let wire = Duration::from_micros(8 * Self::PIECE as u64) / Self::SPEEDS_MBPS[rail];
                let mut time = start + Self::ROUND_TRIP + Duration::from_micros(delays[rail]);
                for _ in 0..pieces[rail] {
                    time += wire;
                    let landed = self.stripe.gauges[id(rail)].landed + Self::PIECE as u64;
                    self.stripe.handle_progress(id(rail), landed, time);
                    self.now = self.now.max(time);
                }
                carried[rail] += pieces[rail];
            }
            self.now += Duration::from_micros(25);
        }
        carried
    }

    #[track_caller]
    fn assert_uses_just_the_fast_rails(&mut self) {
        let carried @ [fast @ .., slow] = self.send(1000, [0; 4]);
        assert!(fast.iter().all(|&pieces| pieces >= 990) && slow <= 20, "{carried:?}");
    }
}

#[test]
fn a_cold_first_piece_does_not_cost_a_rail_its_share() {
    for advertised in [PingPong::SPEEDS_MBPS, [20_000; 4]] {
        for cold in [[10, 45, 55, 60], [0, 900, 0, 0], [3000, 0, 3000, 0]] {
            let mut link = PingPong::new(advertised);
            link.send(1, cold);
            link.assert_uses_just_the_fast_rails();
        }
    }
}

/// As when a rail is admitted beside one that is warm, and has yet to open its streams.
#[test]
fn a_rail_that_joins_cold_has_its_share_within_milliseconds() {
    for cold_pieces in 1..6 {
        let mut link = PingPong::new(PingPong::SPEEDS_MBPS);
        link.send(100, [0; 4]);
        link.stripe.handle_admitted(id(1), None);
        let mut carried = 0;
        while carried < cold_pieces {
            carried += link.send(1, [0, 150, 0, 0])[1];
        }
        link.send(300, [0; 4]);
        link.assert_uses_just_the_fast_rails();
    }
}

/// The kernel may take that long to make room for the descriptors of new streams.
#[test]
fn a_long_stall_among_a_links_first_pieces_does_not_cost_it_its_share() {
    for before in [1, 5, 10] {
        let mut link = PingPong::new(PingPong::SPEEDS_MBPS);
        link.send(before, [0; 4]);
        link.send(1, [0, 20_000, 0, 0]);
        link.assert_uses_just_the_fast_rails();
    }
}

#[test]
fn a_stall_of_the_host_does_not_cost_a_rail_its_share() {
    let mut link = PingPong::new(PingPong::SPEEDS_MBPS);
    link.send(100, [0; 4]);
    link.send(1, [0, 5000, 5000, 0]);
    link.assert_uses_just_the_fast_rails();
}

#[test]
fn a_rail_that_stalls_now_and_then_is_avoided() {
    let mut link = PingPong::new(PingPong::SPEEDS_MBPS);
    for _ in 0..2 {
        link.send(100, [0; 4]);
        link.send(1, [0, 4000, 0, 0]);
    }
    let [_, avoided, ..] = link.send(1000, [0; 4]);
    assert!(avoided <= 1, "{avoided}");
}

#[test]
fn a_rail_that_stalls_is_avoided_and_is_used_again_within_seconds() {
    for (messages, delay) in [(3, 2000), (1, 200_000)] {
        let mut link = PingPong::new(PingPong::SPEEDS_MBPS);
        link.send(100, [0; 4]);
        link.send(messages, [0, delay, 0, 0]);
        let [_, avoided, ..] = link.send(1000, [0; 4]);
        assert!(avoided <= 1, "{avoided}");
        let until = link.now + Duration::from_secs(4);
        while link.now < until {
            link.send(100, [0; 4]);
        }
        link.assert_uses_just_the_fast_rails();
    }
}

/// As in a job that computes between short steps, each of which a slow rail would hold up.
#[test]
fn pauses_do_not_bring_the_advertised_speeds_back() {
    for advertised in [PingPong::SPEEDS_MBPS, [20_000; 4], [20_000, 20_000, 2_000, 200_000]] {
        let (mut link, mut carried) = (PingPong::new(advertised), [0; 4]);
        link.send(1000, [0; 4]);
        let mut steps_on_slow = 0;
        // It takes a dozen pieces to trust the slow rail's rate.
        for step in 0..40 {
            link.now += 2 * RETRY_AFTER;
            carried = link.send(5, [0; 4]);
            steps_on_slow += if step < 20 { 0 } else { carried[3] };
        }
        let [fast @ .., _] = carried;
        assert!((1..10).contains(&steps_on_slow), "{advertised:?}: {steps_on_slow}");
        assert!(fast.iter().all(|&pieces| pieces >= 5), "{advertised:?}: {carried:?}");
    }
}
