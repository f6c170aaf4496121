//! The sending end's flow.

use super::backlog::Backlog;
use super::credits::Credits;
use super::{Activity, Fault, Loan, Unfinished, cost, violation, window};
use crate::rails::{MAX_RAILS, RailSet};
use crate::wire::record::{Credit, Eager, MAX_PIECES, Stamp, all_pieces};
use std::collections::VecDeque;
use std::ops::Range;
use weft_core::fabric::Target;
use weft_core::transport::Request;
use weft_core::{LINE, MemoryKind, Result, error};

/// Pieces start on page boundaries of an aligned buffer, and so on whole lines.
const PIECE_ALIGNMENT: usize = 32 * LINE;

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Free,
    /// Copied. Done once the link has this message on its way.
    Eager {
        sequence: u64,
    },
    /// Waiting for a credit.
    Deferred,
    /// Waiting for the receiver's `Done`.
    Putting,
    /// Acknowledged. Done once no link reads it.
    Delivered,
}

#[derive(Clone, Copy)]
struct Send {
    stage: Stage,
    loan: Loan,
    slot: u8,
    pieces: u8,
    piece_len: u32,
    // Each of these has a bit for each piece.
    unposted: u32,
    being_read: u32,
    /// Its link died, and only the receiver can say whether it landed.
    in_doubt: u32,
    /// The rail whose current link took each piece.
    carrier: [RailSet; MAX_PIECES],
}

/// The next put to make.
pub struct Piece {
    pub op: u32,
    pub loan: Loan,
    pub offset: usize,
    pub len: usize,
    pub stamp: Stamp,
    /// The rails that can carry it.
    pub rails: RailSet,
}

/// Whether a message was taken.
pub enum Admission {
    Taken(Request),
    /// It needs a buffer that the receiver has not offered.
    NoCredit,
    /// Requests or replay space have run out.
    Full,
}

pub struct Outbound {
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
    released: u64,
    credits: Credits,
    sends: Box<[Send; Request::LIMIT]>,
    free: Vec<u16>,
    /// The one send that was taken before its credit came, and its tag.
    deferred: Option<(u16, i32)>,
    /// The sends with unposted pieces.
    queue: VecDeque<u16>,
    reads_on_rail: [u32; MAX_RAILS],
}

impl Outbound {
    pub fn new(eager_limit: usize, first_sequence: u64) -> Self {
        let idle = Send {
            stage: Stage::Free,
            loan: Loan::NONE,
            slot: 0,
            pieces: 0,
            piece_len: 0,
            unposted: 0,
            being_read: 0,
            in_doubt: 0,
            carrier: [RailSet::EMPTY; _],
        };
        Self {
            eager_limit,
            window: window(eager_limit) as u64,
            replay: Backlog::new(window(eager_limit)),
            told: 0,
            next_sequence: first_sequence,
            acknowledged: first_sequence,
            dispatched: first_sequence,
            spent: first_sequence,
            released: first_sequence,
            credits: Credits::new(first_sequence),
            sends: Box::new([idle; _]),
            free: (0..Request::LIMIT as u16).rev().collect(),
            deferred: None,
            queue: VecDeque::with_capacity(Request::LIMIT),
            reads_on_rail: [0; _],
        }
    }

    /// Adopts the receiver's limit, which comes with the first welcome.
    pub fn lower_eager_limit(&mut self, limit: usize) {
        self.eager_limit = self.eager_limit.min(limit);
        self.window = window(self.eager_limit) as u64;
    }

    /// What [`admit`](Self::admit) does with a small message while no credit is open, which is the
    /// rule when all are small. `None` leaves the message to `admit`. No send may be deferred.
    ///
    /// # Safety
    /// A loan of host memory must be readable.
    #[inline(always)]
    pub unsafe fn admit_uncredited(&mut self, loan: Loan, tag: i32) -> Option<Request> {
        let len = loan.len as usize;
        let is_small = len <= self.eager_limit && loan.kind == MemoryKind::Host;
        if !(is_small && self.credits.is_empty() && self.has_window(len) && self.replay.fits(len)) {
            return None;
        }
        let index = self.free.pop()?;
        // SAFETY: the caller vouches for the loan, and it is host memory.
        unsafe { self.copy_eager(index, loan, tag, self.credits.horizon()) };
        Some(Request(index))
    }

    /// With no credit, the receiver may have to hold a message until a buffer is posted.
    #[inline(always)]
    fn has_window(&self, len: usize) -> bool {
        self.spent + cost(len) <= self.released + self.window
    }

    /// # Safety
    /// The loan must be empty, or readable host memory.
    #[inline(always)]
    unsafe fn copy_eager(&mut self, index: u16, loan: Loan, tag: i32, from: u64) {
        let payload = match loan.len as usize {
            0 => &[],
            // SAFETY: the caller's promise.
            len => unsafe { std::slice::from_raw_parts(loan.pointer(), len) },
        };
        let (sequence, send) = (self.next_sequence, &mut self.sends[usize::from(index)]);
        (send.stage, send.loan) = (Stage::Eager { sequence }, loan);
        self.next_sequence += 1;
        self.spent += cost(payload.len());
        self.replay.push(&Eager { tag, sequence, from, payload });
    }

    /// Takes a message if it can leave now.
    ///
    /// # Safety
    /// A loan of host memory must be readable.
    #[inline]
    pub unsafe fn admit(
        &mut self,
        loan: Loan,
        tag: i32,
        piece_len: usize,
    ) -> Result<Admission, Fault> {
        let len = loan.len as usize;
        let eager = self.is_eager(&loan);
        if self.deferred.is_some_and(|(_, earlier)| earlier == tag) {
            return Ok(Admission::NoCredit);
        }
        let Some(&index) = self.free.last() else { return Ok(Admission::Full) };
        if eager && !self.replay.fits(len) {
            return Ok(Admission::Full);
        }
        let slot = self.take_credit(tag, loan.len)?;
        if eager && (slot.is_some() || self.has_window(len)) {
            let at = self.replay.len();
            let from = slot.map_or(self.credits.horizon(), |slot| self.credits.buffer(slot));
            // SAFETY: the caller vouches for the loan, and it is empty or host memory.
            unsafe { self.copy_eager(index, loan, tag, from) };
            if slot.is_some() {
                self.replay.claim_at(at);
            }
        } else {
            let Some(slot) = slot else { return Ok(Admission::NoCredit) };
            self.sends[usize::from(index)].loan = loan;
            self.begin_putting(index, slot, piece_len);
        }
        self.free.pop();
        Ok(Admission::Taken(Request(index)))
    }

    #[inline]
    fn is_eager(&self, loan: &Loan) -> bool {
        loan.len == 0 || (loan.len as usize <= self.eager_limit && loan.kind == MemoryKind::Host)
    }

    /// The slot of the oldest open buffer with `tag`, which must hold `len` bytes.
    #[inline]
    fn take_credit(&mut self, tag: i32, len: u32) -> Result<Option<u8>, Fault> {
        let Some(slot) = self.credits.take(tag) else { return Ok(None) };
        let room = self.credits.offer(slot).room;
        if len > room { Err(Fault::Oversize { len, room }) } else { Ok(Some(slot)) }
    }

    #[inline]
    fn begin_putting(&mut self, index: u16, slot: u8, piece_len: usize) {
        let send = &mut self.sends[usize::from(index)];
        let len = send.loan.len as usize;
        let wanted = len.div_ceil(piece_len).min(MAX_PIECES);
        let piece_len = len.div_ceil(wanted).next_multiple_of(PIECE_ALIGNMENT);
        (send.stage, send.slot) = (Stage::Putting, slot);
        (send.pieces, send.piece_len) = (len.div_ceil(piece_len) as u8, piece_len as u32);
        (send.unposted, send.in_doubt) = (all_pieces(send.pieces), 0);
        send.carrier = [RailSet::EMPTY; _];
        self.credits.offer(slot).send = Some(index);
        self.queue.push_back(index);
    }

    /// Takes a message that has no credit yet, unless one is waiting already. Under LL, NCCL checks
    /// every flag of a declined message before each new offer, which slows all its connections.
    pub fn defer(&mut self, loan: Loan, tag: i32) -> Option<Request> {
        if self.deferred.is_some() || self.is_eager(&loan) {
            return None;
        }
        let index = self.free.pop()?;
        let send = &mut self.sends[usize::from(index)];
        (send.stage, send.loan, self.deferred) = (Stage::Deferred, loan, Some((index, tag)));
        Some(Request(index))
    }

    /// The length of the deferred message.
    #[inline]
    pub fn deferred_len(&self) -> Option<usize> {
        self.deferred.map(|(index, _)| self.sends[usize::from(index)].loan.len as usize)
    }

    /// Starts the deferred message if its credit has come.
    pub fn resume(&mut self, piece_len: usize) -> Result<(), Fault> {
        if let Some((index, tag)) = self.deferred
            && let Some(slot) = self.take_credit(tag, self.sends[usize::from(index)].loan.len)?
        {
            self.deferred = None;
            self.begin_putting(index, slot, piece_len);
        }
        Ok(())
    }

    /// Frees `request` and returns its length, if it is done.
    #[inline]
    pub fn finish(&mut self, request: Request) -> Result<Option<usize>> {
        let send = self.sends.get_mut(usize::from(request.0)).filter(|s| s.stage != Stage::Free);
        let send = send.ok_or_else(|| error!(Usage, "a send was tested after it was done"))?;
        let done = match send.stage {
            Stage::Eager { sequence } => sequence < self.dispatched,
            Stage::Delivered => send.being_read == 0,
            Stage::Deferred | Stage::Putting | Stage::Free => false,
        };
        if !done {
            return Ok(None);
        }
        send.stage = Stage::Free;
        self.free.push(request.0);
        Ok(Some(send.loan.len as usize))
    }

    /// The next eager record for the control link.
    #[inline(always)]
    pub fn untold(&self) -> Option<&[u8]> {
        (self.told < self.replay.len()).then(|| self.replay.encoded_at(self.told))
    }

    #[inline]
    pub fn mark_told(&mut self, bytes: usize) {
        self.told += bytes;
    }

    /// The control link needs no further call for the notes that it has taken.
    #[inline]
    pub fn mark_dispatched(&mut self) {
        if self.told == self.replay.len() {
            self.dispatched = self.next_sequence;
        }
    }

    /// Whether it has pieces to post, now or when a credit comes.
    #[inline]
    pub fn has_pieces(&self) -> bool {
        !self.queue.is_empty() || self.deferred.is_some()
    }

    #[inline]
    pub fn next_piece(&mut self) -> Option<Piece> {
        let index = *self.queue.front()?;
        let send = &self.sends[usize::from(index)];
        let piece = send.unposted.trailing_zeros();
        let offset = piece as usize * send.piece_len as usize;
        Some(Piece {
            op: u32::from(index) << 8 | piece,
            loan: send.loan,
            offset,
            len: (send.loan.len as usize - offset).min(send.piece_len as usize),
            stamp: Stamp { slot: send.slot, piece: piece as u8, pieces: send.pieces },
            rails: self.credits.offer(send.slot).rails,
        })
    }

    #[inline]
    pub fn target(&self, piece: &Piece, rail: usize) -> Target {
        self.credits.target(piece.stamp.slot, rail)
    }

    /// The link of `rail` took the last [`next_piece`](Self::next_piece).
    #[inline]
    pub fn mark_posted(&mut self, piece: &Piece, rail: usize) {
        let send = &mut self.sends[piece.op as usize >> 8];
        send.unposted &= !(1 << piece.stamp.piece);
        send.being_read |= 1 << piece.stamp.piece;
        send.carrier[usize::from(piece.stamp.piece)] = RailSet::only(rail);
        self.reads_on_rail[rail] += 1;
        if send.unposted == 0 {
            self.queue.pop_front();
        }
    }

    /// Whether the link of `rail` owes a [`Sent`](weft_core::fabric::Event::Sent).
    #[inline]
    pub fn is_reading(&self, rail: usize) -> bool {
        self.reads_on_rail[rail] > 0
    }

    #[inline]
    pub fn on_sent(&mut self, op: u32, rail: usize) -> Result<()> {
        let bit = 1u32.checked_shl(op & 0xff).unwrap_or(0);
        let send = self.sends.get_mut(op as usize >> 8).filter(|send| send.being_read & bit != 0);
        send.ok_or_else(|| error!(Internal, "a link finished a put that it did not hold"))?
            .being_read &= !bit;
        self.reads_on_rail[rail] -= 1;
        Ok(())
    }

    pub fn on_ack(&mut self, seen: u64, released: u64) -> Result<()> {
        if !(self.acknowledged..=self.next_sequence).contains(&seen) || released > self.spent {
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
        (self.acknowledged, self.released) = (seen, released);
        Ok(())
    }

    #[inline]
    pub fn on_credit(&mut self, credit: &Credit<'_>) -> Result<()> {
        let previous = *self.credits.offer(credit.buffer as u8);
        if credit.buffer >= self.credits.horizon() {
            if previous.send.is_some() {
                // The slot is free again, so its last buffer was complete.
                self.on_done(previous.buffer);
            }
            // The acknowledgement before this credit retired all that the receiver had seen, so
            // the oldest unpaired message with this tag, if there is one, will fill the buffer.
            let filled = self.replay.claim(credit.tag).is_some();
            self.credits.add(credit, !filled)?;
        } else if let Some(index) = previous.send {
            let send = &mut self.sends[usize::from(index)];
            let missing = std::mem::take(&mut send.in_doubt) & !credit.landed;
            if send.unposted == 0 && missing != 0 {
                // Older messages hold up the collective, so they go before the unposted ones.
                let sends = &self.sends;
                let credits = &mut self.credits;
                let older = |&other: &u16| {
                    credits.offer(sends[usize::from(other)].slot).buffer < credit.buffer
                };
                let position = self.queue.iter().copied().take_while(older).count();
                self.queue.insert(position, index);
            }
            self.sends[usize::from(index)].unposted |= missing;
        }
        self.credits.set_targets(credit)
    }

    #[inline]
    pub fn on_done(&mut self, buffer: u64) {
        let offer = self.credits.offer(buffer as u8);
        let Some(index) = offer.send.take_if(|_| offer.buffer == buffer) else { return };
        let send = &mut self.sends[usize::from(index)];
        send.stage = Stage::Delivered;
        if std::mem::take(&mut send.unposted) != 0 {
            self.queue.retain(|&queued| queued != index);
        }
    }

    /// A new epoch begins. Its acknowledgement, which follows, says where the replay starts.
    pub fn on_recovered(&mut self, base: u64) {
        self.told = 0;
        for slot in 0..=u8::MAX {
            let buffer = self.credits.offer(slot).buffer;
            if buffer < base {
                self.on_done(buffer);
            }
        }
    }

    pub fn on_link_joined(&mut self, rail: usize) {
        self.credits.add_rail(rail);
    }

    /// The link of `rail` has been dropped.
    pub fn on_link_lost(&mut self, rail: usize) {
        self.credits.forget_rail(rail);
        self.reads_on_rail[rail] = 0;
        for send in self.sends.iter_mut() {
            for (piece, carrier) in send.carrier.iter_mut().enumerate() {
                if carrier.contains(rail) {
                    *carrier = RailSet::EMPTY;
                    send.being_read &= !(1 << piece);
                    send.in_doubt |= 1 << piece;
                }
            }
        }
    }

    /// The buffers that a link reads or may yet read.
    pub fn loans(&self) -> impl Iterator<Item = &Loan> {
        let held = |send: &&Send| {
            matches!(send.stage, Stage::Deferred | Stage::Putting) || send.being_read != 0
        };
        self.pending().filter(held).map(|send| &send.loan)
    }

    fn pending(&self) -> impl Iterator<Item = &Send> {
        let pending = Request::LIMIT - self.free.len();
        self.sends.iter().filter(|send| send.stage != Stage::Free).take(pending)
    }

    /// The eager messages whose sends may have completed, and that the receiver has not
    /// acknowledged.
    pub fn unacknowledged(&self) -> Range<u64> {
        self.acknowledged..self.dispatched
    }

    /// The buffer before which no send awaits a `Done`.
    pub fn settled(&self) -> u64 {
        let putting = self.pending().filter(|send| send.stage == Stage::Putting);
        putting.map(|send| self.credits.buffer(send.slot)).min().unwrap_or(self.credits.horizon())
    }

    /// What the receiver is not known to have.
    pub fn unfinished(&self) -> Unfinished {
        let eager = (self.next_sequence - self.acknowledged) as usize;
        let eager_bytes = (self.replay.len() - eager * Eager::HEADER) as u64;
        let put_bytes: u64 = self.loans().map(|loan| u64::from(loan.len)).sum();
        Unfinished { requests: eager + self.loans().count(), bytes: eager_bytes + put_bytes }
    }

    /// `declined` says that a send is waiting to be admitted.
    pub fn activity(&self, declined: bool) -> Activity {
        let is_deferred = self.deferred.is_some();
        match (self.loans().nth(is_deferred.into()), declined || is_deferred) {
            (Some(_), _) => Activity::Moving,
            (None, true) => Activity::WaitingForPeer,
            (None, false) => Activity::Idle,
        }
    }
}
