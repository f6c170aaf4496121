//! Holds a normal exit back until every send that has completed is delivered.
//!
//! Many jobs exit without destroying their communicators, and NCCL before 2.28 never says that it
//! has finished, so closing cannot be relied on for this.

use crate::serviced::Serviced;
use std::panic::catch_unwind;
use std::sync::{Arc, Mutex, Once, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use weft_core::PerProcess;
use weft_core::lock;

const POLL: Duration = Duration::from_millis(1);
const LOCK_DEADLINE: Duration = Duration::from_secs(1);

/// An engine of any fabric.
pub trait Exiting: Send + Sync {
    fn peers(&self) -> Vec<Arc<dyn Serviced>>;
}

static ENGINES: PerProcess<Mutex<Vec<Weak<dyn Exiting>>>> = PerProcess::new(Mutex::default);

pub fn register(engine: Weak<dyn Exiting>) {
    static HANDLER: Once = Once::new();
    // SAFETY: the handler lets no panic out, and runs before this library is unloaded.
    HANDLER.call_once(|| _ = unsafe { libc::atexit(at_exit) });
    let mut engines = lock(ENGINES.get());
    engines.retain(|engine| engine.strong_count() > 0);
    engines.push(engine);
}

extern "C" fn at_exit() {
    let _ = catch_unwind(|| {
        let engines = lock_at_exit(|| ENGINES.get().try_lock().ok()).map(|engines| engines.clone());
        let engines = engines.iter().flatten().filter_map(Weak::upgrade);
        let peers: Vec<_> = engines.flat_map(|engine| engine.peers()).collect();
        if !peers.is_empty() {
            // The exiting thread has lost its thread-locals by now, and a logger needs them.
            let _ = weft_core::spawn("weft-exit", || deliver(peers)).map(JoinHandle::join);
        }
    });
}

fn deliver(mut peers: Vec<Arc<dyn Serviced>>) {
    // All begin before any is waited for, since two exiting ranks may wait for each other.
    peers.retain(|peer| peer.begin_exit());
    while !peers.is_empty() {
        thread::sleep(POLL);
        peers.retain(|peer| peer.holds_exit());
    }
}

/// Repeats `try_lock`. It gives up after a while, because `exit` may come from a signal handler on
/// the lock's holder.
pub fn lock_at_exit<Guard>(try_lock: impl Fn() -> Option<Guard>) -> Option<Guard> {
    let start = Instant::now();
    loop {
        match try_lock() {
            None if start.elapsed() < LOCK_DEADLINE => thread::yield_now(),
            outcome => return outcome,
        }
    }
}
