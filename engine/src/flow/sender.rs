//! A flow's sending end: how it opens, resumes and closes around its [messages](Outbound).

use super::end::{Activity, FlowEnd, SendState, Unfinished, violation};
use super::outbound::Outbound;
use super::pieces::{Piece, PieceSizes};
use crate::buffer::UserBuffer;
use crate::ids::{FlowId, Token};
use crate::wire::record::{FlowRecord, Oversize};
use std::ops::Range;
use weft_core::Result;

/// How far the flow has got in this epoch. The receiver answers each `Open` and each `Close` once,
/// and only one is unanswered at a time, so no record for an id follows its `Released`.
#[derive(Clone, Copy, PartialEq)]
enum Phase {
    OpenDue,
    OpenSent,
    Running,
    Released,
}

/// What a record means beyond the flow.
pub enum SendEvent {
    /// The receiver has closed.
    Closed,
    Oversize(Oversize),
    Released,
}

pub struct SendFlow {
    pub messages: Outbound,
    phase: Phase,
    /// The listener's token, for as long as this end wants to use it.
    token: Token,
    is_accepted: bool,
    /// It has failed. It still replays its completed sends, and makes no more puts.
    is_stopped: bool,
    credit_request: SendState,
    close: SendState,
    oversize: Option<Oversize>,
    /// What the last `Settled` said, or 0 if it may have been lost.
    settled_told: u64,
    is_settled_due: bool,
    /// The eager messages before this one are on the peer's host, though no `Ack` has retired them.
    arrived_before: u64,
    /// Before this end leaves, the eager messages before this one must be delivered.
    owed_before: u64,
    /// A send has been declined since the last was taken.
    pub is_declined: bool,
}

impl SendFlow {
    pub fn new(id: FlowId, token: Token, first_sequence: u64) -> Self {
        Self {
            messages: Outbound::new(id, first_sequence),
            phase: Phase::OpenDue,
            token,
            is_accepted: false,
            is_stopped: false,
            credit_request: SendState::Idle,
            close: SendState::Idle,
            oversize: None,
            settled_told: 0,
            is_settled_due: false,
            arrived_before: 0,
            owed_before: 0,
            is_declined: false,
        }
    }

    /// Whether the receiver has ever taken it.
    pub fn is_accepted(&self) -> bool {
        self.is_accepted
    }

    /// Whether the receiver has taken it in this epoch.
    #[inline]
    pub fn is_running(&self) -> bool {
        self.phase == Phase::Running
    }

    /// Whether a small message would be all that it has to send.
    #[inline(always)]
    pub fn has_only_eager_work(&self) -> bool {
        self.is_running() && !self.messages.has_pieces() && !self.messages.has_deferred()
    }

    #[inline]
    pub fn request_credits(&mut self) {
        self.credit_request.request();
    }

    /// Has a `Settled` sent if there is news, so that a receiver that has finished may leave.
    pub fn request_settled(&mut self) {
        self.is_settled_due |= self.owes_settled() && self.messages.settled() > self.settled_told;
    }

    /// Whether it has heard a `Done` that no `Settled` has covered.
    fn owes_settled(&self) -> bool {
        self.settled_told < self.messages.delivered_before()
    }

    pub fn close(&mut self) {
        self.close.request();
        self.is_declined = false;
    }

    /// Ends it with whatever is pending. Before the next [`poll_record`](Self::poll_record), the
    /// links of [`Outbound::rails_writing`] must be dropped.
    pub fn stop(&mut self, oversize: Option<Oversize>) {
        self.close();
        self.is_stopped = true;
        self.token = Token::NONE;
        self.oversize = self.oversize.or(oversize);
    }

    pub fn handle_epoch(&mut self) {
        if self.phase != Phase::Released {
            self.phase = Phase::OpenDue;
            self.close.repeat();
        }
    }

    /// An `Ack` that is too old to act on still shows what has arrived.
    pub fn handle_arrival(&mut self, seen: u64) {
        self.arrived_before = self.arrived_before.max(seen);
    }

    /// Takes a record of this epoch. For a credit, the flow must have tables.
    #[inline(always)]
    pub fn handle_record(
        &mut self,
        record: &FlowRecord<'_>,
        sizes: &PieceSizes,
    ) -> Result<Option<SendEvent>> {
        match (*record, self.phase) {
            (FlowRecord::Resume { base }, Phase::OpenSent) => self.handle_resume(base),
            (FlowRecord::Released, Phase::OpenSent) => return Ok(Some(self.handle_released())),
            (FlowRecord::Released, Phase::Running) if self.close == SendState::Sent => {
                return Ok(Some(self.handle_released()));
            }
            (FlowRecord::Ack { seen, matched }, Phase::Running) => {
                self.messages.handle_ack(seen, matched)?;
            }
            (FlowRecord::Credit(_) | FlowRecord::Done { .. }, Phase::Running)
                if self.is_stopped => {}
            (FlowRecord::Credit(credit), Phase::Running) => {
                self.messages.handle_credit(&credit)?;
                return Ok(self.messages.start_deferred(sizes).err().map(SendEvent::Oversize));
            }
            (FlowRecord::Done { buffer }, Phase::Running) => self.messages.handle_done(buffer),
            (FlowRecord::CreditStop, Phase::Running) => self.reset_credit_request(),
            (FlowRecord::Close(cause), Phase::Running) => {
                return Ok(Some(cause.map_or(SendEvent::Closed, SendEvent::Oversize)));
            }
            _ => return Err(violation("the receiver sent a record that is out of place")),
        }
        Ok(None)
    }

    fn handle_resume(&mut self, base: u64) {
        self.phase = Phase::Running;
        self.is_accepted = true;
        self.token = Token::NONE;
        self.messages.handle_resume(base);
        // The last `Settled` may have been lost. A flow with no tables has had time to send it.
        if self.messages.has_tables() {
            self.settled_told = 0;
        }
        self.reset_credit_request();
    }

    fn reset_credit_request(&mut self) {
        let is_waiting = self.messages.has_deferred();
        self.credit_request = if is_waiting { SendState::Due } else { SendState::Idle };
    }

    /// The receiver releases a flow only after its `Close`, which follows all of its messages.
    fn handle_released(&mut self) -> SendEvent {
        self.phase = Phase::Released;
        self.handle_arrival(u64::MAX);
        SendEvent::Released
    }

    /// Whether it has an eager message or a record for the control link.
    #[inline]
    pub fn has_notes(&self) -> bool {
        match self.phase {
            Phase::OpenDue => true,
            // The receiver forgets the flow when it reads that.
            Phase::Running if self.close == SendState::Sent => false,
            Phase::Running => {
                self.messages.has_untold()
                    || self.credit_request == SendState::Due
                    || self.messages.needs_slots()
                    || self.is_settled_due
                    || self.is_close_due()
            }
            Phase::OpenSent | Phase::Released => false,
        }
    }

    /// The receiver would fail what it has not received, and forget the flow while a link reads for it.
    #[inline]
    fn is_close_due(&self) -> bool {
        self.close == SendState::Due
            && (self.is_stopped || self.messages.detached_in_flight() == 0)
            && !self.messages.is_copy_being_read()
    }

    /// The next record to send, for a flow that [has notes](Self::has_notes) and has told all of its
    /// eager messages.
    #[inline]
    pub fn poll_record(&mut self) -> Option<FlowRecord<'static>> {
        if self.phase == Phase::OpenDue {
            self.phase = Phase::OpenSent;
            Some(FlowRecord::Open(self.token))
        } else if self.credit_request.take() {
            Some(FlowRecord::CreditRequest)
        } else if let Some(buffer) = self.poll_slot_request() {
            Some(FlowRecord::SlotRequest { buffer })
        } else if std::mem::take(&mut self.is_settled_due) {
            self.settled_told = self.messages.settled();
            Some(FlowRecord::Settled { buffer: self.settled_told })
        } else {
            (self.is_close_due() && self.close.take()).then_some(FlowRecord::Close(self.oversize))
        }
    }

    /// A stopped flow would hold slots that it never fills, so its requests are dropped.
    #[inline]
    fn poll_slot_request(&mut self) -> Option<u64> {
        std::iter::from_fn(|| self.messages.poll_slot_request()).find(|_| !self.is_stopped)
    }

    #[inline]
    pub fn next_piece(&self) -> Option<Piece> {
        if self.is_running() && !self.is_stopped { self.messages.next_piece() } else { None }
    }

    /// Fixes what must be delivered before the process may exit.
    pub fn begin_leaving(&mut self) {
        self.owed_before = self.messages.unacknowledged().end;
        self.request_settled();
    }

    /// Whether the receiver has yet to acknowledge some of that.
    pub fn owes_messages(&self) -> bool {
        self.messages.unacknowledged().start < self.owed_before
            || self.messages.detached_in_flight() > 0
    }

    /// Whether the control link of this epoch has taken every eager message.
    pub fn has_told_all(&self) -> bool {
        self.is_running() && !self.messages.has_untold()
    }

    /// How many sends have completed that the peer's host is not known to have received.
    pub fn doubtful_sends(&self) -> usize {
        let Range { start, end } = self.messages.unacknowledged();
        self.messages.count_messages(start.max(self.arrived_before)..end)
            + self.messages.detached_in_flight()
    }
}

impl FlowEnd for SendFlow {
    fn activity(&self) -> Activity {
        self.messages.activity(self.is_declined)
    }

    fn unfinished(&self) -> Unfinished {
        self.messages.unfinished()
    }

    fn buffers(&self) -> impl Iterator<Item = &UserBuffer> {
        self.messages.buffers()
    }

    fn is_idle(&self) -> bool {
        let is_waiting = !self.is_accepted || self.is_declined || self.owes_settled();
        self.messages.is_empty() && !is_waiting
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::Admission;
    use crate::ids::{RailId, RailSet, SlotId};
    use crate::wire::record::Credit;
    use weft_core::fabric::Tuning;

    fn sizes() -> PieceSizes {
        PieceSizes { tuning: Tuning::new(0, 4096), rails: 1 }
    }

    fn hear(flow: &mut SendFlow, record: FlowRecord<'_>) {
        flow.handle_record(&record, &sizes()).unwrap();
    }

    fn resume(flow: &mut SendFlow, base: u64) {
        assert!(matches!(flow.poll_record(), Some(FlowRecord::Open(_))));
        hear(flow, FlowRecord::Resume { base });
    }

    /// A running flow with a credit for each of `tags`.
    fn credited(tags: &[i32]) -> SendFlow {
        let mut flow = SendFlow::new(FlowId(0), Token::NONE, 0);
        flow.allocate_tables();
        resume(&mut flow, 0);
        for (buffer, &tag) in (0..).zip(tags) {
            let (slot, rails) = (SlotId::default(), RailSet::only(RailId::FIRST));
            let credit = Credit { buffer, tag, room: 8, landed: 0, slot, rails, targets: &[0; 16] };
            hear(&mut flow, FlowRecord::Credit(credit));
        }
        flow
    }

    fn deliver(flow: &mut SendFlow, tag: i32, buffer: u64) {
        let message = UserBuffer::on_gpu(8);
        assert!(matches!(flow.messages.admit(&message, tag, &sizes()), Ok(Admission::Taken(_))));
        hear(flow, FlowRecord::Done { buffer });
    }

    fn next_settled(flow: &mut SendFlow) -> Option<u64> {
        flow.request_settled();
        flow.poll_record().map(|record| match record {
            FlowRecord::Settled { buffer } => buffer,
            other => panic!("{other:?}"),
        })
    }

    /// The receiver would exit without waiting for that buffer's `Done` to arrive.
    #[test]
    fn a_buffer_is_not_settled_while_its_credit_may_take_a_put() {
        let mut flow = credited(&[0, 0, 1]);
        assert_eq!(next_settled(&mut flow), None);
        deliver(&mut flow, 0, 0);
        assert_eq!(next_settled(&mut flow), Some(1));
        deliver(&mut flow, 1, 2);
        assert_eq!(next_settled(&mut flow), None);
        deliver(&mut flow, 0, 1);
        assert_eq!(next_settled(&mut flow), Some(3));
        assert_eq!(next_settled(&mut flow), None);
    }

    /// A closed flow with one detached send.
    fn detached() -> SendFlow {
        let (mut flow, message) = (credited(&[0]), UserBuffer::on_gpu(8));
        let Ok(Admission::Taken(request)) = flow.messages.admit(&message, 0, &sizes()) else {
            panic!("it has a credit");
        };
        let put = flow.next_piece().unwrap().id;
        flow.messages.mark_posted(put, RailId::FIRST);
        assert!(flow.messages.detachable(request).is_none());
        assert!(flow.messages.handle_sent(put) && flow.messages.detachable(request).is_some());
        flow.messages.detach(request, message);
        flow.close();
        flow
    }

    #[test]
    fn a_detached_send_holds_back_the_close_and_the_exit_until_it_is_done() {
        let mut flow = detached();
        assert_eq!((flow.buffers().count(), flow.doubtful_sends()), (0, 1));
        assert!(flow.owes_messages() && !flow.has_notes());
        hear(&mut flow, FlowRecord::Done { buffer: 0 });
        assert!(!flow.owes_messages() && matches!(flow.poll_record(), Some(FlowRecord::Close(_))));
        flow.messages.free_detached();
        assert!(flow.messages.is_empty());
    }

    /// The flow would be forgotten, and its copy freed.
    #[test]
    fn a_flow_does_not_close_while_a_link_reads_a_copy() {
        let mut flow = detached();
        flow.messages.handle_link_lost(RailId::FIRST);
        let (slot, rails) = (SlotId::default(), RailSet::only(RailId::FIRST));
        let again =
            Credit { buffer: 0, tag: 0, room: 8, landed: 0, slot, rails, targets: &[0; 16] };
        hear(&mut flow, FlowRecord::Credit(again));
        let put = flow.next_piece().unwrap().id;
        flow.messages.mark_posted(put, RailId::FIRST);
        hear(&mut flow, FlowRecord::Done { buffer: 0 });
        assert!(!flow.has_notes());
        assert!(flow.messages.handle_sent(put) && flow.has_notes());
    }

    #[test]
    fn a_new_epoch_repeats_what_was_settled() {
        let mut flow = credited(&[0]);
        deliver(&mut flow, 0, 0);
        assert_eq!(next_settled(&mut flow), Some(1));
        flow.handle_epoch();
        resume(&mut flow, 1);
        assert_eq!(next_settled(&mut flow), Some(1));
    }
}
