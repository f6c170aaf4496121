//! A peer's flows, and how far each is in its life.
//!
//! Only *active* flows get periodic work or hold tables, so idle ones cost no time and little memory.

use super::leaving::Leaving;
use crate::flow::{Activity, FlowEnd, Unfinished};
use crate::ids::FlowKey;
use crate::status::Counters;
use slab::Slab;
use std::ops::{Index, IndexMut};
use std::time::Duration;
use weft_core::Error;

/// A flow keeps its tables through a pause of this length, such as that between training steps.
const KEEP_TABLES: Duration = Duration::from_secs(10);

pub struct Entry<T> {
    pub flow: T,
    /// Why it has ended, if it has. Requests that are not done report this.
    pub failure: Option<Error>,
    pub counters: Counters,
    /// Set by the close, or else by the process's exit.
    pub leaving: Option<Leaving>,
    /// The caller has not dropped its connection.
    is_owned: bool,
    /// It ended with messages pending, while it was owned.
    is_broken: bool,
    is_active: bool,
    /// `counters` and the time, at the last sample.
    sampled: (Counters, Duration),
    /// When it was last idle or finished a message.
    progressed_at: Duration,
    /// When it was last not idle.
    used_at: Duration,
}

impl<T> Entry<T> {
    pub fn is_owned(&self) -> bool {
        self.is_owned
    }

    #[inline]
    pub fn count_message(&mut self, bytes: usize) {
        self.counters.messages += 1;
        self.counters.bytes += bytes as u64;
    }

    /// How long it has had requests and finished none, as of the last sample.
    pub fn stalled_for(&self) -> Duration {
        self.sampled.1.saturating_sub(self.progressed_at)
    }
}

/// The flow that has waited longest.
#[derive(Clone, Copy)]
pub struct LongestWait {
    pub time: Duration,
    pub after_messages: u64,
    pub activity: Activity,
}

/// All of a peer's flows together. What is sampled dates from the last sample.
#[derive(Clone, Copy, Default)]
pub struct Summary {
    /// Sampled, and including flows that have gone.
    pub counters: Counters,
    /// Sampled.
    pub pending: Unfinished,
    /// Sampled.
    pub longest_wait: Option<LongestWait>,
    /// Sampled: some have bytes on their way.
    pub is_moving: bool,
    /// How many have not failed, and how many of those their owners have dropped.
    pub live: usize,
    pub closing: usize,
    /// How many the caller holds, and how many of those ended with messages pending.
    pub owned: usize,
    pub broken: usize,
    /// How many ever ended so.
    pub failures: u64,
}

pub struct FlowTable<T> {
    entries: Slab<Entry<T>>,
    active: Vec<FlowKey>,
    summary: Summary,
}

impl<T> Index<FlowKey> for FlowTable<T> {
    type Output = Entry<T>;

    #[inline(always)]
    fn index(&self, key: FlowKey) -> &Entry<T> {
        &self.entries[key.index()]
    }
}

impl<T> IndexMut<FlowKey> for FlowTable<T> {
    #[inline(always)]
    fn index_mut(&mut self, key: FlowKey) -> &mut Entry<T> {
        &mut self.entries[key.index()]
    }
}

impl<T: FlowEnd> FlowTable<T> {
    pub fn new() -> Self {
        Self { entries: Slab::new(), active: Vec::new(), summary: Summary::default() }
    }

    /// Flows that have ended count until the other end has let go of them too.
    pub fn has_several(&self) -> bool {
        self.entries.len() > 1
    }

    pub fn summary(&self) -> &Summary {
        &self.summary
    }

    /// The key that the next flow will get. It is below the most that there have been at once.
    pub fn next_key(&self) -> FlowKey {
        FlowKey(self.entries.vacant_key() as u32)
    }

    /// Adds a flow, which is owned and active.
    pub fn insert(&mut self, flow: T, now: Duration) -> FlowKey {
        let key = self.next_key();
        self.entries.insert(Entry {
            flow,
            failure: None,
            counters: Counters::default(),
            leaving: None,
            is_owned: true,
            is_broken: false,
            is_active: false,
            sampled: (Counters::default(), now),
            progressed_at: now,
            used_at: now,
        });
        self.summary.live += 1;
        self.summary.owned += 1;
        self.activate(key, now);
        key
    }

    #[inline(always)]
    pub fn get_mut(&mut self, key: FlowKey) -> Option<&mut Entry<T>> {
        self.entries.get_mut(key.index())
    }

    pub fn iter(&self) -> impl Iterator<Item = (FlowKey, &Entry<T>)> {
        self.entries.iter().map(|(index, entry)| (FlowKey(index as u32), entry))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (FlowKey, &mut Entry<T>)> {
        self.entries.iter_mut().map(|(index, entry)| (FlowKey(index as u32), entry))
    }

    pub fn has_active(&self) -> bool {
        !self.active.is_empty()
    }

    /// The active flows that have not failed.
    pub fn active(&self) -> impl Iterator<Item = (FlowKey, &Entry<T>)> {
        self.active.iter().map(|&key| (key, &self[key])).filter(|(_, it)| it.failure.is_none())
    }

    pub fn for_each_active(&mut self, mut visit: impl FnMut(FlowKey, &mut Entry<T>)) {
        self.active.iter().for_each(|&key| visit(key, &mut self.entries[key.index()]));
    }

    /// The peer must be woken, since it may have had no reason to be visited.
    pub fn activate(&mut self, key: FlowKey, now: Duration) {
        let entry = &mut self.entries[key.index()];
        if !std::mem::replace(&mut entry.is_active, true) {
            entry.sampled.1 = now;
            entry.progressed_at = now;
            self.active.push(key);
        }
        entry.used_at = now;
    }

    /// Activates a flow that has no tables, and gives it some.
    #[cold]
    pub fn allocate_tables(&mut self, key: FlowKey, now: Duration) {
        self.activate(key, now);
        self[key].flow.allocate_tables();
    }

    /// Returns whether this is its first failure.
    pub fn mark_failed(&mut self, key: FlowKey, error: &Error) -> bool {
        let entry = &mut self.entries[key.index()];
        if entry.failure.is_some() {
            return false;
        }
        entry.failure = Some(error.clone());
        entry.is_broken = entry.is_owned && entry.flow.unfinished().requests > 0;
        self.summary.live -= 1;
        self.summary.closing -= usize::from(!entry.is_owned);
        self.summary.broken += usize::from(entry.is_broken);
        self.summary.failures += u64::from(entry.is_broken);
        true
    }

    pub fn mark_dropped(&mut self, key: FlowKey, now: Duration) {
        self.activate(key, now);
        let entry = &mut self.entries[key.index()];
        entry.is_owned = false;
        self.summary.owned -= 1;
        self.summary.closing += usize::from(entry.failure.is_none());
        self.summary.broken -= usize::from(entry.is_broken);
    }

    /// Brings the summary up to date. Flows that have long been idle stop being active, and those
    /// that neither the caller nor the other end knows any more are removed.
    pub fn sample(&mut self, now: Duration, has_peer_ended: bool) {
        let Self { entries, active, summary } = self;
        summary.pending = Unfinished::default();
        summary.longest_wait = None;
        summary.is_moving = false;
        active.retain(|key| {
            let entry = &mut entries[key.index()];
            entry.sample(summary, now);
            if !entry.is_owned && (entry.flow.is_released() || has_peer_ended) {
                entries.remove(key.index());
                return false;
            }
            entry.is_active = entry.stays_active(now);
            entry.is_active
        });
    }
}

impl<T: FlowEnd> Entry<T> {
    fn sample(&mut self, summary: &mut Summary, now: Duration) {
        let activity = if self.failure.is_none() { self.flow.activity() } else { Activity::Idle };
        let (before, elapsed) = (self.sampled.0, now.saturating_sub(self.sampled.1));
        match activity {
            Activity::Idle => {}
            Activity::WaitingForPeer => self.counters.waiting_for_peer += elapsed,
            Activity::Moving => self.counters.on_the_wire += elapsed,
        }
        self.sampled = (self.counters, now);
        summary.counters.add_growth(&before, &self.counters);

        let has_finished_any = before.messages != self.counters.messages;
        if has_finished_any || !self.flow.is_idle() {
            self.used_at = now;
        }
        if has_finished_any || activity == Activity::Idle {
            self.progressed_at = now;
        }
        if activity != Activity::Idle {
            let (time, after_messages) = (self.stalled_for(), self.counters.messages);
            let waits = summary.longest_wait.into_iter();
            summary.longest_wait = waits
                .chain([LongestWait { time, after_messages, activity }])
                .max_by_key(|it| it.time);
            summary.pending = summary.pending + self.flow.unfinished();
            summary.is_moving |= activity == Activity::Moving;
        }
    }

    fn stays_active(&mut self, now: Duration) -> bool {
        if !self.is_owned {
            // It is removed when it is released.
            return true;
        }
        if self.failure.is_some() {
            // Its requests may still be tested, so it keeps its tables. The drop samples it again.
            return false;
        }
        if self.flow.has_tables() && now > self.used_at + KEEP_TABLES {
            self.flow.free_tables();
        }
        self.flow.has_tables() || !self.flow.is_idle()
    }
}
