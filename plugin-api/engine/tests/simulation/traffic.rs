//! One seeded run: grouped, tagged traffic of every size class, checked byte by byte.

use crate::world::{World, buffer, devices};
use std::collections::VecDeque;
use weft_core::fabric::Tuning;
use weft_core::transport::{Receiver, Request, Sender};
use weft_sim::{Network, Rng};

/// Fills memory that the engine must not write, or must no longer read.
const POISON: u8 = 0xee;
const TAGS: usize = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Faults {
    None,
    Seeded,
}

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

struct Message {
    tag: usize,
    expected: Vec<u8>,
    source: Vec<u8>,
    destination: Vec<u8>,
}

fn plan(rng: &mut Rng) -> Vec<Message> {
    let (tags, mut largest) = (1 + rng.below(TAGS), 0);
    let count = if rng.one_in(10) { 700 } else { 20 + rng.below(60) };
    let message = |index: usize| {
        // Runs of one size class make the connection change between eager and credited sends.
        if index == 0 || rng.one_in(12) {
            largest = [1, 300, 300, 3000, if count > 100 { 5000 } else { 40_000 }][rng.below(5)];
        }
        let len = rng.below(largest);
        let phase = rng.below(233);
        let expected: Vec<_> = (0..233u8).cycle().skip(phase).take(len).collect();
        let destination = vec![POISON; len + rng.below(2) * rng.below(200)];
        Message { tag: rng.below(tags), source: expected.clone(), expected, destination }
    };
    (0..count).map(message).collect()
}

struct Run {
    rng: Rng,
    messages: Vec<Message>,
    /// Each tag's messages that are yet to be sent. Tags take turns in any order.
    unsent: [VecDeque<usize>; TAGS],
    sends: Vec<(Request, usize)>,
    posted: usize,
    receives: Vec<(Request, std::ops::Range<usize>)>,
}

impl Run {
    fn send(&mut self, sender: &dyn Sender) -> Outcome {
        let queue = &mut self.unsent[self.rng.below(TAGS)];
        let Some(&index) = queue.front() else { return Ok(()) };
        let message = &mut self.messages[index];
        // SAFETY: the source outlives the connection, and changes only once the send is done.
        let taken = unsafe { sender.send(&buffer(&mut message.source, message.tag as i32)) }?;
        if let Some(request) = taken {
            self.sends.push((request, index));
            queue.pop_front();
        }
        Ok(())
    }

    fn test_send(&mut self, sender: &dyn Sender) -> Outcome {
        let (which, mut sizes) = (self.rng.below(self.sends.len().max(1)), [0; _]);
        let Some(&(request, index)) = self.sends.get(which) else { return Ok(()) };
        if sender.test(request, &mut sizes)?.is_some() {
            self.sends.swap_remove(which);
            self.messages[index].source.fill(POISON);
            if sizes[0] != self.messages[index].expected.len() {
                return Err(format!("send {index} reported {} bytes", sizes[0]).into());
            }
        }
        Ok(())
    }

    fn receive(&mut self, receiver: &dyn Receiver) -> Outcome {
        let range = self.posted..self.messages.len().min(self.posted + 1 + self.rng.below(8));
        let lend = |message: &mut Message| buffer(&mut message.destination, message.tag as i32);
        let group: Vec<_> = self.messages[range.clone()].iter_mut().map(lend).collect();
        if group.is_empty() {
            return Ok(());
        }
        // SAFETY: the destinations outlive the connection, and change only once they are filled.
        if let Some(request) = unsafe { receiver.receive(&group) }? {
            self.posted = range.end;
            self.receives.push((request, range));
        }
        Ok(())
    }

    fn test_receive(&mut self, receiver: &dyn Receiver) -> Outcome {
        let (which, mut sizes) = (self.rng.below(self.receives.len().max(1)), [0; _]);
        let Some((request, range)) = self.receives.get(which).cloned() else { return Ok(()) };
        if receiver.test(request, &mut sizes)?.is_none() {
            return Ok(());
        }
        self.receives.swap_remove(which);
        for (index, size) in range.zip(sizes) {
            let Message { expected, destination, .. } = &mut self.messages[index];
            if size != expected.len() || destination[..size] != expected[..] {
                return Err(format!(
                    "message {index} of {} bytes arrived wrong, as {size}",
                    expected.len()
                )
                .into());
            }
            destination[..size].fill(POISON);
        }
        Ok(())
    }

    fn all_sent(&self) -> bool {
        self.sends.is_empty() && self.unsent.iter().all(VecDeque::is_empty)
    }

    fn all_received(&self) -> bool {
        self.receives.is_empty() && self.posted == self.messages.len()
    }
}

/// Resets and cuts that come at any step, until there have been enough.
struct Weather {
    rng: Rng,
    left: usize,
    rarity: usize,
    mend_at: [Option<f64>; 3],
}

impl Weather {
    fn act(&mut self, world: &World) {
        for (cable, mend_at) in self.mend_at.iter_mut().enumerate() {
            if mend_at.take_if(|at| world.seconds() > *at).is_some() {
                world.network.set_cut(cable, false);
            }
        }
        if self.left == 0 || !self.rng.one_in(self.rarity) {
            return;
        }
        self.left -= 1;
        if self.rng.one_in(3) {
            let cable = self.rng.below(3);
            world.network.set_cut(cable, true);
            self.mend_at[cable] = Some(world.seconds() + self.rng.below(1500) as f64 / 1e3);
        } else {
            world.network.reset_one();
        }
    }
}

pub fn run(seed: u64, faults: Faults, first_sequence: u64) -> Outcome {
    let mut rng = Rng(seed);
    let tuning =
        Tuning::new([0, 256, 2048, 16_384][rng.below(4)], [1, 8192, 1 << 20][rng.below(3)]);
    let rails = [devices(1 + rng.below(3)), devices(1 + rng.below(3))];
    let mut weather = Weather {
        rng: Rng(!seed),
        left: if faults == Faults::None { 0 } else { rng.below(25) },
        rarity: [5, 40, 300][rng.below(3)],
        mend_at: [None; _],
    };
    let messages = plan(&mut rng);
    let unsent = std::array::from_fn(|tag| {
        (0..messages.len()).filter(|&m| messages[m].tag == tag).collect()
    });
    // Each side and the network get their own share of the turns, so any of them may lag.
    let turns: Vec<usize> = (0..7).flat_map(|action| vec![action; 1 + rng.below(6)]).collect();
    let mut run = Run { rng, messages, unsent, sends: Vec::new(), posted: 0, receives: Vec::new() };
    let world = World::new(Network::seeded(seed), rails, tuning, first_sequence);
    let (sender, receiver) = world.connect(|| weather.act(&world))?;
    let (mut sender, mut receiver) = (Some(sender), Some(receiver));
    while sender.is_some() || receiver.is_some() {
        weather.act(&world);
        match (turns[run.rng.below(turns.len())], sender.as_deref(), receiver.as_deref()) {
            (0, Some(sender), _) => run.send(sender)?,
            (1, Some(sender), _) => run.test_send(sender)?,
            (2, _, Some(receiver)) => run.receive(receiver)?,
            (3, _, Some(receiver)) => run.test_receive(receiver)?,
            (4, ..) => {
                world.wait(run.rng.below(10_000) as u64);
                world.hosts[run.rng.below(2)].tick();
            }
            _ => world.network.step(),
        }
        // Each end closes as soon as it has finished, which must cost the other nothing.
        sender.take_if(|_| run.all_sent());
        receiver.take_if(|_| run.all_received());
        if world.seconds() > 600.0 {
            return Err(format!(
                "stuck: {:#?}",
                world.hosts.iter().map(|host| host.status()).collect::<Vec<_>>()
            )
            .into());
        }
    }
    let closed_at = world.seconds();
    while world.hosts.iter().any(|host| !host.status().is_empty()) {
        weather.act(&world);
        world.idle();
        if world.seconds() > closed_at + 30.0 {
            return Err("the close did not finish".into());
        }
    }
    match run.messages.iter().position(|m| m.destination.iter().any(|&byte| byte != POISON)) {
        Some(index) => Err(format!("message {index} was written late, or past its end").into()),
        None => Ok(()),
    }
}
