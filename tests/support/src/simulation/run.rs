//! One seeded run: connections of grouped, tagged traffic of every size class, which share their
//! peers. They open at any time, meet faults, and some are aborted. Stuck ones may stand beside them.

use super::World;
use super::stuck::Stuck;
use weft_conformance::Pattern;
use weft_conformance::traffic::{Failure, Message, Plan, Sink, Source};
use weft_core::MemoryKind;
use weft_core::fabric::Fabric;
use weft_core::transport::{MAX_RECEIVES, Receiver, Sender};
use weft_sim::Rng;

const TAGS: usize = 3;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

fn plan(rng: &mut Rng, connections: usize) -> Plan {
    let (tags, mut largest, mut groups) = (1 + rng.below(TAGS), 1, Vec::new());
    let count = if rng.one_in(10) { 160 } else { 5 + rng.below(14) }.div_ceil(connections);
    for _ in 0..count {
        let size = 1 + rng.below(8);
        let message = |_| {
            // Runs of one size class make the connection change between eager and credited sends.
            if largest == 1 || rng.one_in(12) {
                largest = [2, 300, 300, 3000, if count > 50 { 5000 } else { 40_000 }][rng.below(5)];
            }
            let len = rng.below(largest);
            let room = len + rng.below(2) * rng.below(200);
            Message { len, room, tag: rng.below(tags) as i32, skew: 0 }
        };
        groups.push((0..size).map(message).collect());
    }
    Plan::new(&groups, rng.below(60_000))
}

struct Connection {
    sender: Option<Box<dyn Sender>>,
    receiver: Option<Box<dyn Receiver>>,
    source: Source,
    sink: Sink,
    /// The end that aborts, and after how many messages have arrived.
    abort: Option<(usize, usize)>,
    is_aborted: bool,
}

impl Connection {
    fn new(ends: (Box<dyn Sender>, Box<dyn Receiver>), plan: Plan, rng: &mut Rng) -> Outcome<Self> {
        let mut source = Source::new(&*ends.0, plan.clone(), MemoryKind::Host)?;
        let mut sink = Sink::new(&*ends.1, plan, MemoryKind::Host)?;
        (source.depth, sink.depth) = (usize::MAX, usize::MAX);
        let abort = rng.one_in(5).then(|| (rng.below(2), rng.below(sink.limit)));
        let (sender, receiver) = (Some(ends.0), Some(ends.1));
        Ok(Self { sender, receiver, source, sink, abort, is_aborted: false })
    }

    fn is_open(&self) -> bool {
        self.sender.is_some() || self.receiver.is_some()
    }

    fn act(&mut self, action: usize, rng: &mut Rng) -> Outcome {
        let (stream, which) = (rng.below(TAGS), rng.below(MAX_RECEIVES));
        let outcome = match (action, self.sender.as_deref(), self.receiver.as_deref()) {
            (0, Some(sender), _) => self.source.offer(sender, stream).map_err(Failure::Call),
            (1, Some(sender), _) => self.source.poll(sender, stream, which),
            (2, _, Some(receiver)) => self.sink.offer(receiver),
            (3, _, Some(receiver)) => self.sink.poll(receiver, which),
            _ => Ok(false),
        };
        let mut closes = [self.source.done, self.sink.done].map(|done| done == self.sink.limit);
        match outcome {
            Err(Failure::Call(_)) if self.is_aborted => closes[action / 2] = true,
            outcome => _ = outcome?,
        }
        if let Some((end, _)) = self.abort.take_if(|(_, after)| self.sink.done >= *after) {
            (closes[end], self.is_aborted) = (true, true);
        }
        // Each end closes as soon as it has finished, which must cost the other nothing.
        // SAFETY: each arena goes back to its own end, which is then dropped.
        unsafe {
            if let Some(sender) = self.sender.take_if(|_| closes[0]) {
                self.source.arena.deregister(&*sender)?;
                self.source.arena.fill(Pattern::REUSED);
            }
            if let Some(receiver) = self.receiver.take_if(|_| closes[1]) {
                self.sink.arena.deregister(&*receiver)?;
                self.sink.check_idle_buffers()?;
                self.sink.abandon()?;
            }
        }
        Ok(())
    }
}

/// Faults that come at any step, until there have been enough.
struct Faults {
    rng: Rng,
    left: usize,
    rarity: usize,
    mend_at: [Option<f64>; 3],
}

impl Faults {
    fn act<F: Fabric>(&mut self, world: &World<F>) {
        for (cable, mend_at) in self.mend_at.iter_mut().enumerate() {
            if mend_at.take_if(|at| world.seconds() > *at).is_some() {
                world.network.set_cut(cable, false);
            }
        }
        if self.left == 0 || !self.rng.one_in(self.rarity) {
            return;
        }
        self.left -= 1;
        match (self.rng.below(3), &world.medium) {
            (_, Some(medium)) if self.rng.one_in(2) => {
                medium.fail();
                // What breaks a flow often breaks the side channels too, which is then seen first.
                if self.rng.one_in(3) {
                    (0..4).for_each(|_| world.network.reset_one());
                }
            }
            (0, _) => {
                let cable = self.rng.below(3);
                world.network.set_cut(cable, true);
                self.mend_at[cable] = Some(world.seconds() + self.rng.below(1500) as f64 / 1e3);
            }
            _ => world.network.reset_one(),
        }
    }
}

/// Carries traffic between the hosts of `world`, with up to `faults` faults.
pub fn run<F: Fabric>(world: &World<F>, mut rng: Rng, faults: usize) -> Outcome {
    let (left, rarity) = (rng.below(faults + 1), [5, 40, 300][rng.below(3)]);
    let mut faults = Faults { rng: Rng(!rng.0), left, rarity, mend_at: [None; _] };
    let count = if rng.one_in(6) { 4 + rng.below(13) } else { 1 + rng.below(3) };
    // Most go one way, so that they meet in one peer.
    let usual = rng.below(2);
    let (mut stuck, mut connections) = (Vec::new(), Vec::<Connection>::new());
    for _ in 0..if rng.one_in(8) { Stuck::ENOUGH_TO_STARVE } else { rng.below(4) / 3 } {
        stuck.push(Stuck::new(world, world.connect_from(usual, || faults.act(world))?)?);
    }
    // Each side and the network get their own share of the turns, so any of them may lag.
    let turns: Vec<usize> = (0..7).flat_map(|action| vec![action; 1 + rng.below(6)]).collect();
    let status = || world.hosts.iter().flat_map(|host| host.status()).collect::<Vec<_>>();
    let arrival_rarity = [1, 30, 300][rng.below(3)];
    while connections.len() < count || connections.iter().any(Connection::is_open) {
        faults.act(world);
        if connections.is_empty() || (connections.len() < count && rng.one_in(arrival_rarity)) {
            let ends =
                world.connect_from(usual ^ usize::from(rng.one_in(4)), || faults.act(world))?;
            connections.push(Connection::new(ends, plan(&mut rng, count), &mut rng)?);
        }
        let which = rng.below(connections.len());
        match turns[rng.below(turns.len())] {
            action @ 0..4 => connections[which].act(action, &mut rng)?,
            4 => {
                world.wait(rng.below(10_000) as u64);
                world.hosts[rng.below(2)].tick();
            }
            _ => world.step(),
        }
        if world.seconds() > 600.0 {
            return Err(format!("stuck: {:#?}", status()).into());
        }
    }
    drop(stuck);
    let closed_at = world.seconds();
    while !status().is_empty() {
        faults.act(world);
        world.idle();
        if world.seconds() > closed_at + 30.0 {
            return Err(format!("the close did not finish: {:#?}", status()).into());
        }
    }
    // Whatever was held back arrives now.
    world.medium.iter().for_each(|medium| medium.heal());
    (0..3).for_each(|cable| world.network.set_cut(cable, false));
    (0..20).for_each(|_| world.idle());
    for Connection { source, sink, .. } in connections {
        sink.check_idle_buffers()?;
        drop([source.arena.pages, sink.arena.pages].map(std::mem::ManuallyDrop::into_inner));
    }
    Ok(())
}
