//! Limits warnings that many peers or connections would repeat.

use crate::rails::quality::Symptom;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;
use weft_core::{DeviceId, lock};

const INTERVAL: Duration = Duration::from_secs(10);

/// Warnings on one topic never crowd out those on another.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Trouble,
    /// A link of this device was lost.
    Loss(DeviceId),
    /// Bytes have changed on their way to this device.
    Corruption(DeviceId),
    /// A rail of this device has got a symptom, or lost it.
    Rail(DeviceId, Option<Symptom>),
    Transport {
        is_on_fallback: bool,
    },
    Waiting,
    Undelivered,
}

/// When each topic may next be warned of.
#[derive(Default)]
pub struct Throttle(Mutex<BTreeMap<Topic, Duration>>);

impl Throttle {
    pub fn allows(&self, topic: Topic, now: Duration) -> bool {
        let mut topics = lock(&self.0);
        let next = topics.entry(topic).or_default();
        let is_allowed = now >= *next;
        if is_allowed {
            *next = now + INTERVAL;
        }
        is_allowed
    }
}
