//! Engines that this program links, each on some of the guest's devices.

use weft_core::transport::{Receiver, Sender};
use weft_core::{Env, Report, Result};
use weft_engine::Engine;
use weft_testing::traffic::{self, Place, Traffic};
use weft_verbs::Verbs;

pub type Host = Engine<Verbs>;

/// A host with the devices in `cards`.
pub fn host(cards: &str, settings: &[(&str, &str)]) -> Host {
    let env = Env::default().with("NCCL_IB_HCA", cards);
    let env = settings.iter().fold(env, |env, (name, value)| env.with(name, value));
    Engine::open(&env, &mut Report::default()).unwrap()
}

pub fn connect(from: &Host, to: &Host) -> Result<(Box<dyn Sender>, Box<dyn Receiver>)> {
    let guest = weft_testing::hosts::Host::current();
    traffic::connect(Place(&guest, from, 0), Place(&guest, to, 0))
}

pub fn traffic(from: &Host, to: &Host) -> Traffic {
    Traffic::local(from, to, &[300_000, 8, 65_536, 1000, 0])
}
