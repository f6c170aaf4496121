//! The messages of a flow's sending end.

mod long_path;

use super::backlog::Backlog;
use super::credits::Credits;
use super::end::{Activity, Unfinished, violation};
use super::parts::UNFINISHED;
use super::pieces::{Piece, PieceSizes, PutId};
use super::send_request::{SendRequest, SendStage};
use super::window::{EagerLimits, cost, window};
use crate::buffer::UserBuffer;
use crate::ids::{FlowId, RailId, RailSet};
use crate::wire::record::{Credit, Eager, Oversize};
use crate::wire::stamp::{Stamp, all_pieces};
use std::collections::VecDeque;
use std::ops::Range;
use weft_core::transport::Request;
use weft_core::{Result, error};

/// A ring has two messages in a step, and the last step's may still await their `Done`.
const STREAMING_SENDS: usize = 4;

/// Whether a message was taken.
pub enum Admission {
    Taken(Request),
    /// It needs a buffer that the receiver has not offered.
    NoCredit,
    /// Requests or replay space have run out.
    Full,
}

pub struct Outbound {
    id: FlowId,
    /// Up to this length a host message is always eager.
    eager_limit: usize,
    window: u64,
    /// The eager messages that are not acknowledged. A claimed one is paired with a credit.
    replay: Backlog,
    /// The bytes of `replay` that the control link has taken.
    told: usize,
    next_sequence: u64,
    acknowledged: u64,
    /// Eager messages before this one need no further call to arrive.
    dispatched: u64,
    /// The cost of all eager messages, and of those that have reached their buffers.
    spent: u64,
    matched: u64,
    credits: Credits,
    /// By request. Empty while the flow has no tables.
    sends: Box<[SendRequest]>,
    free: Vec<u8>,
    /// The one send that was taken before its credit came, and its tag.
    deferred: Option<(u8, i32)>,
    /// The sends with unposted pieces.
    queue: VecDeque<u8>,
    /// Some send in `queue` may need a slot.
    needs_slots: bool,
    /// One past the newest buffer whose put is known to have landed.
    delivered_before: u64,
}

impl Outbound {
    /// With no tables, and no room for a message.
    pub fn new(id: FlowId, first_sequence: u64) -> Self {
        Self {
            id,
            eager_limit: 0,
            window: 0,
            replay: Backlog::new(0),
            told: 0,
            next_sequence: first_sequence,
            acknowledged: first_sequence,
            dispatched: first_sequence,
            spent: first_sequence,
            matched: first_sequence,
            credits: Credits::new(first_sequence),
            sends: Box::default(),
            free: Vec::new(),
            deferred: None,
            queue: VecDeque::new(),
            needs_slots: false,
            delivered_before: 0,
        }
    }

    #[inline]
    pub fn id(&self) -> FlowId {
        self.id
    }

    /// They must be set before there are tables.
    pub fn set_eager_limits(&mut self, limits: EagerLimits) {
        self.eager_limit = limits.short;
        self.window = window(limits.medium) as u64;
    }

    #[inline]
    pub fn has_tables(&self) -> bool {
        !self.sends.is_empty()
    }

    pub fn allocate_tables(&mut self) {
        self.replay = Backlog::new(self.window as usize);
        self.credits.allocate();
        self.sends = vec![SendRequest::FREE; Request::LIMIT].into();
        self.free = (0..=u8::MAX).rev().collect();
        self.queue.reserve_exact(Request::LIMIT);
    }

    pub fn free_tables(&mut self) {
        self.replay = Backlog::new(0);
        self.credits = Credits::new(self.credits.horizon());
        self.sends = Box::default();
        self.free = Vec::new();
        self.queue = VecDeque::new();
    }

    /// Whether the caller has so many sends under way that their rate matters more than their latency.
    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.sends.len() - self.free.len() >= STREAMING_SENDS
    }

    /// Whether the tables hold nothing.
    pub fn is_empty(&self) -> bool {
        self.free.len() == self.sends.len() && self.replay.is_empty() && self.credits.is_empty()
    }

    /// What [`admit`](Self::admit) does with a small message while no credit is open, which is the
    /// rule when all are small. `None` leaves the message to `admit`. No send may be deferred.
    #[inline(always)]
    pub fn admit_uncredited(&mut self, message: &UserBuffer, tag: i32) -> Option<Request> {
        let payload = self.eager_payload(message)?;
        let len = payload.len();
        if !(self.credits.is_empty() && self.has_window(len) && self.replay.fits(len)) {
            return None;
        }
        let request = self.free.pop()?;
        self.copy_eager(request, payload, tag, self.credits.horizon());
        Some(Request(request.into()))
    }

    #[inline(always)]
    fn eager_payload<'a>(&self, message: &'a UserBuffer) -> Option<&'a [u8]> {
        if message.len() <= self.eager_limit { message.host_bytes() } else { None }
    }

    /// With no credit, the receiver may have to hold a message until a buffer is posted.
    #[inline(always)]
    fn has_window(&self, len: usize) -> bool {
        self.spent + cost(len) <= self.matched + self.window
    }

    #[inline(always)]
    fn copy_eager(&mut self, request: u8, payload: &[u8], tag: i32, from: u64) {
        let sequence = self.next_sequence;
        self.sends[usize::from(request)].stage =
            SendStage::Eager { sequence, len: payload.len() as u32 };
        self.next_sequence += 1;
        self.spent += cost(payload.len());
        self.replay.push(&Eager { flow: self.id, tag, sequence: sequence as u32, from, payload });
    }

    /// Takes a message if it can leave now.
    #[inline]
    pub fn admit(
        &mut self,
        message: &UserBuffer,
        tag: i32,
        sizes: &PieceSizes,
    ) -> Result<Admission, Oversize> {
        self.admit_as(message, self.eager_payload(message), tag, sizes)
    }

    /// The same, but a host message of up to the medium limit is eager or is not taken.
    pub fn admit_medium(
        &mut self,
        message: &UserBuffer,
        tag: i32,
        sizes: &PieceSizes,
    ) -> Result<Admission, Oversize> {
        self.admit_as(message, message.host_bytes(), tag, sizes)
    }

    #[inline(always)]
    fn admit_as(
        &mut self,
        message: &UserBuffer,
        eager: Option<&[u8]>,
        tag: i32,
        sizes: &PieceSizes,
    ) -> Result<Admission, Oversize> {
        if self.deferred.is_some_and(|(_, earlier)| earlier == tag) {
            return Ok(Admission::NoCredit);
        }
        let Some(&request) = self.free.last() else { return Ok(Admission::Full) };
        if eager.is_some() && !self.replay.fits(message.len()) {
            return Ok(Admission::Full);
        }
        match (eager, self.take_credit(tag, message.len())?) {
            (Some(payload), Some(buffer)) => {
                let at = self.replay.len();
                self.copy_eager(request, payload, tag, buffer);
                self.replay.claim_at(at);
            }
            (Some(payload), None) if self.has_window(payload.len()) => {
                self.copy_eager(request, payload, tag, self.credits.horizon());
            }
            (None, Some(buffer)) => {
                self.sends[usize::from(request)].message = *message;
                self.begin_putting(request, buffer, sizes);
            }
            (_, None) => return Ok(Admission::NoCredit),
        }
        self.free.pop();
        Ok(Admission::Taken(Request(request.into())))
    }

    /// The oldest open buffer with `tag`, which must hold `len` bytes.
    #[inline]
    fn take_credit(&mut self, tag: i32, len: usize) -> Result<Option<u64>, Oversize> {
        match self.credits.take(tag) {
            Some(offer) if len > offer.room as usize => {
                Err(Oversize { len: len as u32, room: offer.room })
            }
            offer => Ok(offer.map(|offer| offer.buffer)),
        }
    }

    #[inline]
    fn begin_putting(&mut self, request: u8, buffer: u64, sizes: &PieceSizes) {
        let len = self.sends[usize::from(request)].message.len();
        let piece_len = sizes.for_message(len, || self.is_streaming());
        let (send, offer) = (&mut self.sends[usize::from(request)], self.credits.offer_mut(buffer));
        send.stage = SendStage::Putting { buffer };
        send.pieces = len.div_ceil(piece_len) as u8;
        send.piece_len = piece_len as u32;
        send.unposted = all_pieces(send.pieces);
        send.in_doubt = 0;
        send.carrier = [RailSet::EMPTY; _];
        send.needs_slot = offer.rails.is_empty();
        self.needs_slots |= send.needs_slot;
        offer.send = Some(request);
        self.queue.push_back(request);
    }

    /// Takes a message that has no credit yet, unless one is waiting already. Under LL, NCCL checks
    /// every flag of a declined message before each new offer, which slows all its connections.
    pub fn defer(&mut self, message: &UserBuffer, tag: i32) -> Option<Request> {
        if self.deferred.is_some() || self.eager_payload(message).is_some() {
            return None;
        }
        let request = self.free.pop()?;
        let send = &mut self.sends[usize::from(request)];
        send.stage = SendStage::Deferred;
        send.message = *message;
        self.deferred = Some((request, tag));
        Some(Request(request.into()))
    }

    #[inline]
    pub fn has_deferred(&self) -> bool {
        self.deferred.is_some()
    }

    /// Starts the deferred message if its credit has come.
    #[inline]
    pub fn start_deferred(&mut self, sizes: &PieceSizes) -> Result<(), Oversize> {
        if let Some((request, tag)) = self.deferred
            && let len = self.sends[usize::from(request)].message.len()
            && let Some(buffer) = self.take_credit(tag, len)?
        {
            self.deferred = None;
            self.begin_putting(request, buffer, sizes);
        }
        Ok(())
    }

    /// Frees `request` and returns its length, if it is done.
    #[inline]
    pub fn finish(&mut self, request: Request) -> Result<Option<usize>> {
        let send = self.sends.get_mut(usize::from(request.0));
        let send = send.filter(|send| send.stage != SendStage::Free);
        let send = send.ok_or_else(|| error!(Usage, "a send was tested after it was done"))?;
        let len = match send.stage {
            SendStage::Eager { sequence, len } if sequence < self.dispatched => len as usize,
            SendStage::Delivered if send.being_read == 0 => send.message.len(),
            _ => return Ok(None),
        };
        send.stage = SendStage::Free;
        self.free.push(request.0 as u8);
        Ok(Some(len))
    }

    /// Whether the receiver has acknowledged the pending send `request`.
    pub fn is_delivered(&self, request: Request) -> bool {
        self.sends[usize::from(request.0)].stage == SendStage::Delivered
    }

    #[inline]
    pub fn has_untold(&self) -> bool {
        self.told < self.replay.len()
    }

    /// The next eager record for the control link.
    #[inline(always)]
    pub fn untold(&self) -> Option<&[u8]> {
        self.has_untold().then(|| self.replay.encoded_at(self.told))
    }

    /// All the eager records that the control link has not taken.
    #[inline(always)]
    pub fn all_untold(&self) -> &[u8] {
        self.replay.encoded_from(self.told)
    }

    #[inline]
    pub fn mark_told(&mut self, bytes: usize) {
        self.told += bytes;
    }

    /// The control link needs no further call for the notes that it has taken.
    #[inline]
    pub fn mark_dispatched(&mut self) {
        if !self.has_untold() {
            self.dispatched = self.next_sequence;
        }
    }

    #[inline]
    pub fn has_pieces(&self) -> bool {
        !self.queue.is_empty()
    }

    #[inline]
    pub fn needs_slots(&self) -> bool {
        self.needs_slots
    }

    /// The next buffer to ask a slot for. They come in the order in which their sends will be
    /// posted, so a slot that is granted never waits behind a send that has none.
    #[inline]
    pub fn poll_slot_request(&mut self) -> Option<u64> {
        if !self.needs_slots {
            return None;
        }
        let needy = self.queue.iter().find(|&&at| self.sends[usize::from(at)].needs_slot);
        self.needs_slots = needy.is_some();
        let send = &mut self.sends[usize::from(*needy?)];
        send.needs_slot = false;
        send.buffer()
    }

    #[inline]
    pub fn next_piece(&self) -> Option<Piece> {
        let request = *self.queue.front()?;
        let send = &self.sends[usize::from(request)];
        let offer = self.credits.offer(send.buffer()?);
        let piece = send.unposted.trailing_zeros() as u8;
        let start = usize::from(piece) * send.piece_len as usize;
        Some(Piece {
            id: PutId { flow: self.id, request, piece },
            message: send.message,
            part: start..send.message.len().min(start + send.piece_len as usize),
            stamp: Stamp { slot: offer.slot, piece, pieces: send.pieces },
            rails: offer.rails,
        })
    }

    /// The link of `rail` took the last [`next_piece`](Self::next_piece). Returns whether that was
    /// all that was left of its message.
    #[inline]
    pub fn mark_posted(&mut self, put: PutId, rail: RailId) -> bool {
        let send = &mut self.sends[usize::from(put.request)];
        send.unposted &= !(1 << put.piece);
        send.being_read |= 1 << put.piece;
        send.carrier[usize::from(put.piece)] = RailSet::only(rail);
        if send.unposted == 0 {
            self.queue.pop_front();
        }
        send.unposted == 0
    }

    /// Returns whether a link did hold `put`.
    #[inline]
    pub fn handle_sent(&mut self, put: PutId) -> bool {
        let bit = 1u32.checked_shl(put.piece.into()).unwrap_or(0);
        let send = self.sends.get_mut(usize::from(put.request));
        send.filter(|send| send.being_read & bit != 0).map(|send| send.being_read &= !bit).is_some()
    }

    pub fn handle_ack(&mut self, seen: u64, matched: u64) -> Result<()> {
        if !(self.acknowledged..=self.next_sequence).contains(&seen) || matched > self.spent {
            return Err(violation("it acknowledged messages that were not sent"));
        }
        let mut bytes = self.replay.len();
        if seen < self.next_sequence {
            let record_after = |at, _| at + self.replay.record_at(at).encoded_len();
            bytes = (self.acknowledged..seen).fold(0, record_after);
        }
        self.replay.consume(bytes);
        self.told = self.told.saturating_sub(bytes);
        self.dispatched = self.dispatched.max(seen);
        self.acknowledged = seen;
        self.matched = matched;
        Ok(())
    }

    /// The flow must have tables.
    #[inline]
    pub fn handle_credit(&mut self, credit: &Credit<'_>) -> Result<()> {
        if credit.buffer < self.credits.horizon() {
            return self.handle_repeated_credit(credit);
        }
        let previous = self.credits.offer(credit.buffer);
        if previous.send.is_some() {
            // The entry is free again, so its last buffer was complete.
            self.handle_done(previous.buffer);
        }
        // The acknowledgement before this credit retired all that the receiver had seen, so the
        // oldest unpaired message with this tag, if there is one, will fill the buffer.
        let is_filled = self.replay.claim(credit.tag).is_some();
        self.credits.add(credit, !is_filled)
    }

    /// A buffer is credited again when it gets a slot, and in each epoch.
    fn handle_repeated_credit(&mut self, credit: &Credit<'_>) -> Result<()> {
        let offer = self.credits.offer_mut(credit.buffer);
        if offer.buffer != credit.buffer {
            return Err(violation("it offered buffers out of order"));
        }
        offer.slot = credit.slot;
        offer.rails = credit.rails;
        let Some(request) = offer.send else { return Ok(()) };
        let send = &mut self.sends[usize::from(request)];
        let missing = std::mem::take(&mut send.in_doubt) & !credit.landed;
        let was_queued = send.unposted != 0;
        send.unposted |= missing;
        if missing != 0 && !was_queued {
            // Older messages hold up the collective, so they go before the unposted ones. It never
            // goes behind one that waits for a slot, which might be waiting for this one's.
            let goes_first = |&other: &u8| {
                let buffer = self.sends[usize::from(other)].buffer();
                buffer.is_some_and(|it| {
                    it < credit.buffer && !self.credits.offer(it).rails.is_empty()
                })
            };
            let position = self.queue.iter().copied().take_while(goes_first).count();
            self.queue.insert(position, request);
        }
        Ok(())
    }

    #[inline]
    pub fn handle_done(&mut self, buffer: u64) {
        if !self.has_tables() {
            return;
        }
        let offer = self.credits.offer_mut(buffer);
        let Some(request) = offer.send.take_if(|_| offer.buffer == buffer) else { return };
        let send = &mut self.sends[usize::from(request)];
        send.stage = SendStage::Delivered;
        self.delivered_before = self.delivered_before.max(buffer.saturating_add(1));
        if std::mem::take(&mut send.unposted) != 0 {
            self.queue.retain(|&queued| queued != request);
        }
    }

    /// The flow goes on in a new epoch. The acknowledgement that follows says where the replay
    /// starts.
    pub fn handle_resume(&mut self, base: u64) {
        self.told = 0;
        for request in 0..self.sends.len() {
            match self.sends[request].buffer() {
                Some(buffer) if buffer < base => self.handle_done(buffer),
                Some(buffer) => {
                    self.sends[request].needs_slot = self.credits.offer(buffer).rails.is_empty();
                    self.needs_slots = true;
                }
                None => {}
            }
        }
    }

    /// The link of `rail` has been dropped.
    pub fn handle_link_lost(&mut self, rail: RailId) {
        self.credits.forget_rail(rail);
        for send in &mut self.sends {
            for (piece, carrier) in send.carrier.iter_mut().enumerate() {
                if carrier.contains(rail) {
                    *carrier = RailSet::EMPTY;
                    send.being_read &= !(1 << piece);
                    send.in_doubt |= 1 << piece;
                }
            }
        }
    }

    /// The rails on which a put may still land.
    pub fn rails_writing(&self) -> RailSet {
        let putting = self.pending().filter(|send| send.buffer().is_some());
        putting.map(SendRequest::carriers).fold(RailSet::EMPTY, RailSet::or)
    }

    /// Those, and the rails whose link may still read a message.
    pub fn rails_in_use(&self) -> RailSet {
        let being_read = self.pending().filter(|send| send.being_read != 0);
        being_read.map(SendRequest::carriers).fold(self.rails_writing(), RailSet::or)
    }

    /// The caller's messages that a link reads or may yet read.
    pub fn buffers(&self) -> impl Iterator<Item = &UserBuffer> {
        self.held().filter(|send| !send.is_detached).map(|send| &send.message)
    }

    fn held(&self) -> impl Iterator<Item = &SendRequest> {
        self.pending().filter(|send| send.is_held())
    }

    fn pending(&self) -> impl Iterator<Item = &SendRequest> {
        let pending = self.sends.len() - self.free.len();
        self.sends.iter().filter(|send| send.stage != SendStage::Free).take(pending)
    }

    /// The eager messages whose sends may have completed, and that the receiver has not
    /// acknowledged.
    pub fn unacknowledged(&self) -> Range<u64> {
        self.acknowledged..self.dispatched
    }

    /// The buffer before which no send awaits a `Done`, or ever will. An open credit may yet take a
    /// put.
    pub fn settled(&self) -> u64 {
        self.pending().filter_map(SendRequest::buffer).fold(self.credits.first_open(), u64::min)
    }

    pub fn delivered_before(&self) -> u64 {
        self.delivered_before
    }

    /// How many eager messages end with one of these `records`, which are not acknowledged.
    pub fn count_messages(&self, records: Range<u64>) -> usize {
        let held = (self.acknowledged..records.end).zip(self.replay.records());
        held.filter(|(sequence, part)| *sequence >= records.start && part.from != UNFINISHED)
            .count()
    }

    /// What the receiver is not known to have.
    pub fn unfinished(&self) -> Unfinished {
        let eager = (self.next_sequence - self.acknowledged) as usize;
        let eager_bytes = (self.replay.len() - eager * Eager::HEADER) as u64;
        let put_bytes: u64 = self.held().map(|send| send.message.len() as u64).sum();
        let messages = self.count_messages(self.acknowledged..self.next_sequence);
        Unfinished { requests: messages + self.held().count(), bytes: eager_bytes + put_bytes }
    }

    /// `is_declined` says that a send is waiting to be admitted.
    pub fn activity(&self, is_declined: bool) -> Activity {
        if self.held().nth(self.has_deferred().into()).is_some() {
            Activity::Moving
        } else if is_declined || self.has_deferred() {
            Activity::WaitingForPeer
        } else {
            Activity::Idle
        }
    }
}
