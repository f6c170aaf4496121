//! Limits warnings that many peers or connections would repeat.

use std::sync::Mutex;
use std::time::Duration;
use weft_core::lock;

const INTERVAL: Duration = Duration::from_secs(10);

/// Warnings on one topic never crowd out those on another.
pub enum Topic {
    Trouble,
    Ban,
    Waiting,
    Undelivered,
}

/// When each topic may next be warned of.
#[derive(Default)]
pub struct Throttle(Mutex<[Duration; 4]>);

impl Throttle {
    pub fn allows(&self, topic: Topic, now: Duration) -> bool {
        let next = &mut lock(&self.0)[topic as usize];
        let is_allowed = now >= *next;
        if is_allowed {
            *next = now + INTERVAL;
        }
        is_allowed
    }
}
