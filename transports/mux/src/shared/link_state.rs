use super::note_window::NoteWindow;
use super::staged_targets::StagedTargets;
use super::unflushed::UnflushedRegions;
use crate::frame::{Control, Frame, LinkId, Tag};
use crate::provider::{Buffer, PeerHandle};
use crate::reorder::{Records, Sequencer};
use std::collections::VecDeque;
use std::time::Duration;
use std::{ptr, slice};
use weft_core::fabric::{Event, SLOTS};
use weft_core::{Error, Result, copy_in_order, error};

/// A link with this many operations outgoing takes no more notes or puts.
pub const MAX_OUTGOING: usize = 48;
/// A link with this many flushes pending takes no more.
const MAX_FLUSHES: usize = 48;
/// The room for notes at first. It grows to the longest burst, which [`NoteWindow`] bounds.
const NOTES_AHEAD: usize = 20 << 10;

/// How far a link has come in closing. A deadline only ever leads to a stronger step.
#[derive(Clone, Copy)]
pub enum Closing {
    /// The ends exchange counts of their puts, and finish those.
    Draining { since: Duration },
    /// The receives that had not matched are being cancelled, and the last frames are leaving.
    Cancelling { since: Duration },
}

#[derive(Clone, Copy)]
pub struct Exposure {
    /// What the library fills.
    pub buffer: Buffer,
    /// The caller's buffer, if `buffer` is the shared endpoint's own and stands in for it.
    pub staged_for: Option<usize>,
    /// The receive that waits for a put at offset 0, until it ends.
    pub waiting: Option<usize>,
}

/// One link, as its shared endpoint sees it.
pub struct LinkState {
    pub secret: u32,
    /// Unique among the shared endpoint's links, and not used again soon. It is part of every tag.
    pub serial: u32,
    /// The other end, and its position among the shared endpoint's peers. Set by the handshake.
    pub remote: LinkId,
    pub peer: PeerHandle,
    pub entry: Option<usize>,
    pub next_sequence: u32,
    pub sequencer: Sequencer,
    pub notes: Records,
    pub note_window: NoteWindow,
    pub events: Vec<Event<'static>>,
    /// Tokens that the endpoint has yet to take, oldest first.
    pub backlog: VecDeque<usize>,
    /// It is on the shared endpoint's list of links with a backlog.
    pub is_backlogged: bool,
    /// The operations that have not ended: messages, puts, receives and flushes.
    pub messages: usize,
    pub puts: usize,
    pub receives: usize,
    pub flushes: usize,
    /// Counts the flushes that have finished.
    pub flushed: u64,
    /// The GPU memory that it has exposed.
    pub written: UnflushedRegions,
    /// Empty at the end that dialled.
    pub exposures: Vec<Option<Exposure>>,
    pub staged_targets: StagedTargets,
    /// For each slot, a bit for the ordinal of each withdrawn receive that has not ended.
    pub withdrawn: [u8; SLOTS],
    /// No exposure is filled any more, and none takes a new receive.
    pub is_revoked: bool,
    /// The ordinal of the last announced put into each of the peer's slots.
    pub ordinals: [u8; SLOTS],
    /// These wrap.
    pub puts_started: u32,
    pub puts_landed: u32,
    /// How many the peer has said that it finished.
    pub peer_sent: Option<u32>,
    /// How many puts the peer started in all, once it has closed.
    pub peer_closed: Option<u32>,
    /// This end has sent its own count.
    pub closed: bool,
    pub closing: Option<Closing>,
    /// Its monitor has given the peer up, so a close will hardly be answered.
    pub has_timed_out: bool,
    /// Counts the frames that arrived in order.
    pub frames_received: u64,
    pub failure: Option<Error>,
}

impl LinkState {
    pub fn new(secret: u32, serial: u32, accepted: bool) -> Self {
        Self {
            secret,
            serial,
            remote: LinkId::default(),
            peer: PeerHandle(0),
            entry: None,
            next_sequence: 0,
            sequencer: Sequencer::starting_at(0),
            notes: Records::with_capacity(if accepted { NOTES_AHEAD } else { NOTES_AHEAD / 4 }),
            note_window: NoteWindow::default(),
            events: Vec::with_capacity(2 * MAX_OUTGOING),
            backlog: VecDeque::with_capacity(2 * MAX_OUTGOING),
            is_backlogged: false,
            messages: 0,
            puts: 0,
            receives: 0,
            flushes: 0,
            flushed: 0,
            written: UnflushedRegions::default(),
            exposures: (0..if accepted { SLOTS } else { 0 }).map(|_| None).collect(),
            staged_targets: StagedTargets::default(),
            withdrawn: [0; _],
            is_revoked: false,
            ordinals: [Tag::WAITING_ORDINALS; _],
            puts_started: 0,
            puts_landed: 0,
            peer_sent: None,
            peer_closed: None,
            closed: false,
            closing: None,
            has_timed_out: false,
            frames_received: 0,
            failure: None,
        }
    }

    /// A link that has failed is busy too, so that its last notes are polled before its error.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.messages + self.puts >= MAX_OUTGOING || self.failure.is_some()
    }

    pub fn takes_flush(&self) -> bool {
        self.flushes < MAX_FLUSHES && self.failure.is_none()
    }

    /// Whether a put of the peer's may be on its way to an exposed buffer.
    pub fn expects_puts(&self) -> bool {
        !self.is_revoked
            && self.peer_closed != Some(self.puts_landed)
            && self.exposures.iter().any(Option::is_some)
    }

    /// Whether the endpoint holds any buffer for a put, at either end, or for a flush.
    pub fn holds_buffers(&self) -> bool {
        self.puts + self.receives + self.flushes > 0
    }

    pub fn puts_sent(&self) -> u32 {
        self.puts_started.wrapping_sub(self.puts as u32)
    }

    /// Whether a put that the peer has finished has not landed. It forgets a count that was met,
    /// which would seem ahead again after the wrap.
    pub fn misses_puts(&mut self) -> bool {
        self.peer_sent.take_if(|sent| sent.wrapping_sub(self.puts_landed).cast_signed() <= 0);
        self.peer_sent.is_some()
    }

    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
    }

    #[inline]
    pub fn on_landed(&mut self, stamp: u32, len: usize) {
        self.puts_landed = self.puts_landed.wrapping_add(1);
        self.events.push(Event::Landed { stamp, len });
    }

    /// The library has put `len` bytes at `offset` in the exposure of `slot`. If that is staged,
    /// this copies them on to the caller's buffer.
    #[inline]
    pub fn place(&mut self, slot: u8, offset: usize, len: usize, stamp: u32) {
        if let Some(Exposure { buffer, staged_for: Some(start), .. }) =
            self.exposures[usize::from(slot)].filter(|_| !self.is_revoked)
        {
            if offset > buffer.len || len > buffer.len - offset {
                return self.fail(error!(Remote, "the peer sent bytes past the end of a buffer"));
            }
            // SAFETY: the range lies within both buffers. The library has finished with this part
            // of the one, and the other is host memory that is exposed and not revoked.
            unsafe {
                let staged = slice::from_raw_parts(buffer.address.add(offset), len);
                copy_in_order(staged, ptr::with_exposed_provenance_mut(start + offset));
            }
        }
        self.on_landed(stamp, len);
    }

    /// Keeps the notes that are now in order, and passes the other frames to `control`.
    #[inline]
    pub fn arrive(
        &mut self,
        sequence: u32,
        frame: &[u8],
        mut control: impl FnMut(Control),
    ) -> Result<()> {
        self.sequencer.arrive(sequence, frame, |frame| {
            self.frames_received += 1;
            match Frame::read(frame)? {
                Frame::Note(note) => self.notes.push(0, note)?,
                Frame::Control(frame) => control(frame),
            }
            Ok(())
        })
    }
}
