//! Two engines on a seeded network and a clock of their own, with no thread or socket.

mod run;
mod stuck;

pub use run::run;
pub use stuck::Stuck;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use weft_core::fabric::Fabric;
use weft_core::transport::{Connection, Receiver, Request, Sender, Transport};
use weft_core::{Device, Env, Qos, Result};
use weft_engine::{Engine, Simulation};
use weft_sim::Network;

/// The time in microseconds.
pub type Clock = Arc<AtomicU64>;

/// What carries a fabric's bytes, if the [`Network`] does not.
pub trait Medium {
    /// Moves some of them.
    fn step(&self);
    /// Makes one thing go wrong.
    fn fail(&self);
    /// Lets go of whatever it holds back.
    fn heal(&self);
}

/// Two hosts, their network and their clock.
pub struct World<F: Fabric> {
    /// The network.
    pub network: Network,
    /// What else moves and fails.
    pub medium: Option<Box<dyn Medium>>,
    /// The hosts.
    pub hosts: [Engine<F>; 2],
    clock: Clock,
}

/// The seeds that `WEFT_SIMULATION_SEEDS` gives, or else the first `quick`.
pub fn seeds(quick: u64) -> Range<u64> {
    let Ok(text) = std::env::var("WEFT_SIMULATION_SEEDS") else { return 0..quick };
    let (first, end) = text.split_once("..").expect("seeds are given as FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// One for each of the first `count` cables.
pub fn devices(count: usize) -> Vec<Device> {
    (0..count).map(|index| Device::new(format!("sim{index}"))).collect()
}

impl<F: Fabric> World<F> {
    /// The counters of its connections start at `first_sequence`.
    pub fn of(network: Network, fabrics: [F; 2], clock: Clock, first_sequence: u64) -> Self {
        let host = |fabric| {
            let simulation = Simulation { clock: Some(Arc::clone(&clock)), first_sequence };
            Engine::simulated(fabric, &Env::default(), simulation).unwrap()
        };
        Self { hosts: fabrics.map(host), network, medium: None, clock }
    }

    /// Moves some of what is under way.
    pub fn step(&self) {
        self.network.step();
        self.medium.iter().for_each(|medium| medium.step());
    }

    /// Advances the clock.
    pub fn wait(&self, micros: u64) {
        self.clock.fetch_add(micros, Relaxed);
    }

    /// The time.
    pub fn seconds(&self) -> f64 {
        self.clock.load(Relaxed) as f64 / 1e6
    }

    /// Ten milliseconds in which everything gets a turn.
    pub fn idle(&self) {
        self.wait(10_000);
        (0..8).for_each(|_| self.step());
        self.hosts.iter().for_each(Engine::tick);
    }

    /// Idles until `attempt` gives a value or an error.
    pub fn until<T>(&self, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        for _ in 0..100_000 {
            if let Some(value) = attempt()? {
                return Ok(value);
            }
            self.idle();
        }
        panic!("nothing happened in 1000 simulated seconds");
    }

    /// The first size of a request, once it is done.
    pub fn finish(&self, end: &dyn Connection, request: Request) -> Result<usize> {
        let mut sizes = [0; _];
        self.until(|| end.test(request, &mut sizes)).map(|_| sizes[0])
    }

    /// Connects the first device of host `from` to the other's, calling `meanwhile` between
    /// attempts.
    pub fn connect_from(
        &self,
        from: usize,
        mut meanwhile: impl FnMut(),
    ) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
        let (mut listener, mut handle) = self.hosts[1 - from].listen(0)?;
        let sender = self.until(|| {
            meanwhile();
            self.hosts[from].connect(0, &mut handle, Qos::default())
        })?;
        Ok((sender, self.until(|| listener.accept())?))
    }
}
