//! Keeps the control queue pair of a dropped link until its last notes have arrived. Destroying it
//! would discard them, and waiting in the drop would hold up a teardown for each connection. It
//! names none of the caller's memory.

use super::control::Control;
use super::work::{Id, kind};
use crate::sys::IBV_WC_SUCCESS;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};
use weft_core::lock;

/// The peer may have dropped its own end, and then nothing answers.
const LINGER: Duration = Duration::from_secs(1);
/// The limit while a listener is being closed, for which the job waits.
const CLOSE_LINGER: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct DrainingQps(Mutex<Vec<(Control, Instant)>>);

impl DrainingQps {
    /// Keeps `control` if the peer may lack some of its notes. The completion of a last grant will
    /// show that they have all arrived.
    pub(super) fn drain(&self, mut control: Control) {
        if !control.is_delivered() && control.grant().is_ok() {
            lock(&self.0).push((control, Instant::now()));
        }
    }

    /// Drops those that are done. Returns whether any remain.
    pub fn reap(&self) -> bool {
        self.reap_after(LINGER)
    }

    fn reap_after(&self, linger: Duration) -> bool {
        let mut lingering = lock(&self.0);
        lingering.retain_mut(|(control, since)| since.elapsed() < linger && is_pending(control));
        !lingering.is_empty()
    }

    /// Waits until none remains.
    pub fn finish(&self) {
        while self.reap_after(CLOSE_LINGER) {
            thread::sleep(Duration::from_micros(200));
        }
    }
}

fn is_pending(control: &mut Control) -> bool {
    let mut space = [MaybeUninit::uninit(); 1];
    while let Ok([completion]) = control.pair.completions.poll(&mut space) {
        let id = Id::of(completion);
        if id.kind == kind::CONTROL_SEND
            && (completion.status != IBV_WC_SUCCESS || control.on_sent(id.number).is_err())
        {
            return false;
        }
    }
    !control.is_delivered()
}
