//! `weft metrics` and `weft top`: what this host's engines publish.

mod fields;
pub mod metrics;
mod screen;
mod server;
mod summary;
pub mod top;

use crate::exit::Result;
use crate::output::note;
use std::time::Duration;
use weft_metrics::{Flow, Peer, Snapshot, Source};

const NOBODY: &str = "no process here is using Weft. A rank appears when it first connects. Run \
                      this as the job's user or as root, in its container or on its host.";

/// One engine's latest snapshot.
struct Engine {
    source: Source,
    snapshot: Snapshot,
    /// How old the snapshot was when it was read.
    age: Duration,
}

/// One look at the host.
#[derive(Default)]
struct HostSnapshot {
    /// In the order of their ranks.
    engines: Vec<Engine>,
    /// Why others could not be read.
    problems: Vec<String>,
}

impl HostSnapshot {
    fn take() -> Result<Self> {
        Ok(Self::of(&Source::all()?))
    }

    fn of(sources: &[Source]) -> Self {
        let mut host = Self::default();
        for &source in sources {
            match source.read() {
                Ok(Some(snapshot)) => {
                    let age = snapshot.time.elapsed().unwrap_or_default();
                    host.engines.push(Engine { source, snapshot, age });
                }
                Ok(None) => {}
                Err(error) => host.problems.push(error.to_string()),
            }
        }
        host.engines.sort_by_key(|e| (e.snapshot.rank.unwrap_or(u32::MAX), e.source));
        host
    }

    /// Says on stderr why an answer is empty or incomplete.
    fn explain(&self) {
        self.problems.iter().for_each(|problem| note(problem));
        if self.engines.is_empty() && self.problems.is_empty() {
            note(NOBODY);
        }
    }
}

fn directions(peer: &Peer) -> [(&'static str, &Flow); 2] {
    [("send", &peer.send), ("receive", &peer.receive)]
}
