//! A flow's receiving end: how it opens, resumes and closes around its [messages](Inbound).

use super::end::{Activity, FlowEnd, SendState, Unfinished};
use super::flushes::Flushes;
use super::inbound::Inbound;
use crate::buffer::UserBuffer;
use crate::ids::FlowId;
use crate::wire::record::{FlowRecord, Oversize};

/// How far the flow has got in this epoch.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    AwaitingOpen,
    ResumeDue { base: u64 },
    Running,
    Released,
}

pub struct ReceiveFlow {
    pub messages: Inbound,
    pub flushes: Flushes,
    pub id: FlowId,
    phase: Phase,
    /// Once this has left `Idle`, the flow takes no message and gives no credit.
    close: SendState,
    oversize: Option<Oversize>,
    /// The sender awaits no `Done` for any buffer before this one, and never will.
    settled: u64,
    /// Before this end leaves, the sender must hear of the buffers before this one.
    owed_before: u64,
}

impl ReceiveFlow {
    pub fn new(id: FlowId, messages: Inbound) -> Self {
        Self {
            messages,
            flushes: Flushes::default(),
            id,
            phase: Phase::AwaitingOpen,
            close: SendState::Idle,
            oversize: None,
            settled: 0,
            owed_before: 0,
        }
    }

    /// Whether the sender has opened it in this epoch, so that it may be sent records.
    #[inline]
    pub fn is_open_in_epoch(&self) -> bool {
        matches!(self.phase, Phase::ResumeDue { .. } | Phase::Running)
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.close != SendState::Idle
    }

    /// Closes it. It writes none of the caller's buffers from now on, though a link still may.
    pub fn stop(&mut self, oversize: Option<Oversize>) {
        self.close.request();
        self.oversize = self.oversize.or(oversize);
    }

    pub fn handle_epoch(&mut self) {
        if self.phase != Phase::Released {
            self.phase = Phase::AwaitingOpen;
            self.close.repeat();
        }
    }

    pub fn handle_open(&mut self) {
        self.phase = Phase::ResumeDue { base: self.messages.resume() };
    }

    /// The sender has closed, and the flow's id is free.
    pub fn handle_close(&mut self) {
        self.stop(None);
        self.phase = Phase::Released;
    }

    pub fn handle_settled(&mut self, buffer: u64) {
        self.settled = self.settled.max(buffer);
    }

    /// The record that goes before all others of the flow, once in each epoch.
    #[inline]
    pub fn poll_resume(&mut self) -> Option<FlowRecord<'static>> {
        let Phase::ResumeDue { base } = self.phase else { return None };
        self.phase = Phase::Running;
        Some(FlowRecord::Resume { base })
    }

    #[inline]
    pub fn poll_credit(&mut self) -> Option<u64> {
        if self.is_stopped() { None } else { self.messages.poll_credit() }
    }

    /// The record that goes after the flow's `Done`s and credits, if there is one.
    #[inline]
    pub fn poll_last_record(&mut self) -> Option<FlowRecord<'static>> {
        if self.close.take() {
            return Some(FlowRecord::Close(self.oversize));
        }
        self.messages.poll_credit_stop()
    }

    /// Fixes what the sender must hear before the process may exit.
    pub fn begin_leaving(&mut self) {
        self.owed_before = self.messages.filled_by_puts();
    }

    /// Whether the sender is not known to have heard all of that.
    pub fn owes_dones(&self) -> bool {
        self.settled < self.owed_before
    }
}

impl FlowEnd for ReceiveFlow {
    fn activity(&self) -> Activity {
        self.messages.activity()
    }

    fn unfinished(&self) -> Unfinished {
        self.messages.unfinished()
    }

    fn buffers(&self) -> impl Iterator<Item = &UserBuffer> {
        self.messages.open_buffers().map(|posted| &posted.memory).chain(self.flushes.buffers())
    }

    fn is_idle(&self) -> bool {
        let is_settled = self.settled >= self.messages.filled_by_puts();
        self.messages.is_empty() && self.flushes.is_empty() && is_settled
    }

    #[inline]
    fn has_tables(&self) -> bool {
        self.messages.has_tables()
    }

    fn allocate_tables(&mut self) {
        self.messages.allocate_tables();
    }

    fn free_tables(&mut self) {
        self.messages.free_tables();
    }

    fn is_released(&self) -> bool {
        self.phase == Phase::Released
    }
}
