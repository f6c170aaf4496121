//! An open link.

use crate::Tcp;
use crate::acknowledger::Acknowledger;
use crate::bottleneck::Bottleneck;
use crate::connector::Connector;
use crate::dial::{Dialled, PathUser};
use crate::encoder::{Encoder, Encoding};
use crate::frames::HEADER;
use crate::inbox::{Inbox, Recipient};
use crate::inline::Inlining;
use crate::lending::Retraction;
use crate::listener::Accepted;
use crate::outbox::Outbox;
use crate::path_watch::PathWatch;
use crate::pool::Pools;
use crate::preamble::LinkId;
use crate::put::{Destination, Outgoing, PutHeader};
use crate::settings::Settings;
use crate::socket::{self, Connected, SendStatus};
use crate::streams::{InboundStreams, OutboundStreams, StreamShared, log_failure_to_open};
use crate::wire::Wire;
use rustix::io::ioctl_fionread;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use weft_core::fabric::{
    Event, LONG_PATH, Link, NOTE_BYTES, Posted, Put, Readiness, Span, Target, WireCounts,
};
use weft_core::staging::{Placer, Stageable};
use weft_core::{Error, ErrorKind, Result, error};

/// The control socket's room for frames besides one of the longest.
const SLACK: usize = 2048;
/// From this length, a note gains more from not being copied than from sharing a system call.
const LONG_NOTE_BYTES: usize = 8 << 10;
/// The puts that may wait on the control socket. As many more may be written and await a poll.
const INLINE_PUTS: usize = 64;
/// As many long notes are more than any socket's buffer holds.
const LAST_READS: usize = 16_384;
/// The silence after which the kernel checks a control socket. Nothing else watches a quiet link.
const CONTROL_KEEPALIVE: Duration = Duration::from_secs(2);
/// How long puts stay on the control socket after no stream could be opened.
pub(crate) const STREAM_RETRY: Duration = Duration::from_secs(3);

/// How long the control socket of an idle link keeps the buffers that its puts needed.
const BUFFER_TIME: Duration = Duration::from_secs(2);

/// What the end that dialled needs to open further sockets.
struct Origin {
    link: LinkId,
    connector: Connector,
    pools: Arc<Pools>,
    /// On a short path.
    wanted_streams: usize,
    next_stream_attempt: Instant,
    _path: PathUser,
}

/// A control socket, and data streams while long puts flow.
pub struct TcpLink {
    /// At the end that dialled, while streams are opening, open or ending.
    outbound: Option<Box<OutboundStreams>>,
    /// At the end that accepted, until the link has fenced itself.
    inbound: Option<InboundStreams>,
    /// What is left of the streams while the link closes.
    retraction: Option<Retraction>,
    /// `None` at the end that accepted.
    origin: Option<Box<Origin>>,
    /// At the end that dialled, until the peer's first note.
    awaits_first_note: bool,
    /// `None` once the link has fenced itself.
    inbox: Option<Inbox>,
    outbox: Outbox,
    control: Connected,
    wire: Wire,
    encoding: Arc<Encoding>,
    /// At the end that dialled.
    bottleneck: Option<Bottleneck>,
    may_compress: bool,
    acknowledger: Acknowledger,
    /// Since when it has held buffers that nothing seems to need.
    idle_buffers_since: Option<Duration>,
    /// A write failed. The peer's last notes may still be unread, so it is reported after them.
    write_error: Option<Error>,
    /// The control socket may hold notes or puts that the peer's kernel has not acknowledged.
    has_unacknowledged: bool,
    path: PathWatch,
    least_round_trip: Duration,
    settings: Arc<Settings>,
    /// It only accompanies another transport's link, whose traffic it cannot see. So each `tend`
    /// watches the path, even while this link is quiet.
    is_control_only: bool,
    /// How many buffers are exposed.
    exposed: usize,
    /// The longest buffer that the GPU may read while it fills.
    polled_bytes: usize,
    inlining: Arc<Inlining>,
    /// The puts that the control socket has taken since the last poll.
    sent_inline: Vec<u32>,
    shared: Arc<StreamShared>,
    /// Empty between polls, each of which swaps it with the list that the streams fill.
    stream_events: Vec<Event<'static>>,
    /// Those of the streams that have ended.
    past_bytes: u64,
    past_retransmits: u64,
}

impl TcpLink {
    pub(crate) fn dialled(dialled: Dialled, tcp: &Tcp) -> Result<Self> {
        let Dialled { control, wire, link, connector, path } = dialled;
        let origin = Origin {
            link,
            connector,
            pools: Arc::clone(&tcp.pools),
            wanted_streams: tcp.streams,
            next_stream_attempt: Instant::now(),
            _path: path,
        };
        Self::new(control, wire, Some(Box::new(origin)), tcp)
    }

    pub(crate) fn accepted(accepted: Accepted, tcp: &Tcp) -> Result<Self> {
        let Accepted { control, wire, link, arrivals } = accepted;
        let mut this = Self::new(control, wire, None, tcp)?;
        let (shared, pools) = (Arc::clone(&this.shared), Arc::clone(&tcp.pools));
        let probes = tcp.settings.keepalive_probes_for(this.least_round_trip);
        this.inbound = Some(InboundStreams::new(link, arrivals, shared, pools, probes));
        Ok(this)
    }

    fn new(control: Connected, wire: Wire, origin: Option<Box<Origin>>, tcp: &Tcp) -> Result<Self> {
        let (settings, receives) = (&tcp.settings, origin.is_none());
        let least_round_trip = socket::least_round_trip(&control);
        suit_control(&control, settings, least_round_trip)?;
        let short = HEADER + NOTE_BYTES + SLACK;
        let long = short + settings.longest_eager();
        let (inbox_bytes, outbox_bytes, inline_puts) =
            if receives { (long, short, 0) } else { (short, long, INLINE_PUTS) };
        let is_clear = tcp.key.is_none();
        let compresses = settings.compression == Some(true);
        let encoding = Arc::new(Encoding::new(settings.checksum && is_clear, compresses));
        // Lengths show through encryption, and those of compressed frames tell of their content.
        let may_compress = settings.compression.unwrap_or(is_clear);
        Ok(Self {
            outbound: None,
            inbound: None,
            retraction: None,
            origin,
            awaits_first_note: !receives,
            inbox: Some(Inbox::new(inbox_bytes)),
            outbox: Outbox::new(outbox_bytes, inline_puts, Encoder::new(Arc::clone(&encoding))),
            control,
            wire,
            encoding,
            bottleneck: (!receives).then(|| Bottleneck::new(Instant::now())),
            may_compress,
            acknowledger: Acknowledger::default(),
            idle_buffers_since: None,
            write_error: None,
            has_unacknowledged: false,
            path: PathWatch::new(settings.patience_for(least_round_trip)),
            least_round_trip,
            settings: Arc::clone(settings),
            is_control_only: tcp.is_control_only(),
            exposed: 0,
            polled_bytes: tcp.polled_bytes,
            inlining: Arc::clone(&tcp.inlining),
            sent_inline: Vec::with_capacity(2 * inline_puts),
            shared: Arc::new(StreamShared::new(receives)),
            stream_events: Vec::new(),
            past_bytes: 0,
            past_retransmits: 0,
        })
    }

    #[inline]
    fn write(&mut self) {
        if !self.outbox.is_empty() && self.write_error.is_none() {
            self.has_unacknowledged = true;
            let sent = |op| self.sent_inline.push(op);
            self.write_error =
                self.outbox.write(self.control.as_raw_fd(), &mut self.wire, sent).err();
        }
    }

    #[inline]
    fn read(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        let Some(inbox) = &mut self.inbox else { return Ok(()) };
        let mut recipient = ControlRecipient {
            shared: &self.shared,
            exposed: self.exposed,
            awaits_first_note: &mut self.awaits_first_note,
            sink,
        };
        let before = inbox.bytes_read();
        let outcome = inbox.read(self.control.as_raw_fd(), &mut self.wire, &mut recipient);
        self.acknowledger.handle_read(&self.control, inbox.bytes_read() > before);
        match outcome {
            Ok(true) => Ok(()),
            Ok(false) => Err(error!(Remote, "the peer closed the socket")),
            Err(error) => {
                if inbox.is_corrupt() {
                    self.shared.count_corrupt_frame();
                }
                Err(error)
            }
        }
    }

    /// One read stops early, and a sender that has left may have filled the socket.
    #[cold]
    fn read_last_notes(&mut self, sink: &mut impl FnMut(Event<'_>)) {
        let has_unread = |link: &Self| ioctl_fionread(&*link.control).is_ok_and(|bytes| bytes > 0);
        for _ in 0..LAST_READS {
            if !has_unread(self) || self.read(sink).is_err() {
                return;
            }
        }
    }

    /// The streams that can take a long put. If there are none, it starts opening some.
    #[inline]
    fn streams_for_put(&mut self) -> Option<&mut OutboundStreams> {
        if self.outbound.is_none() {
            self.open_streams();
        }
        let streams = self.outbound.as_deref_mut()?;
        streams.request().then_some(streams)
    }

    /// # Safety
    /// As for [`Link::put`]. Unless it `may_lend`, the source is needed only until the put is sent.
    #[inline(always)]
    unsafe fn add_put(&mut self, put: Put<'_, ()>, may_lend: bool) -> Result<Posted> {
        let (len, offset) = (put.source.len as u32, put.offset as u32);
        // Compression turns CPU time into speed, so a full link is no reason for workers to rest.
        let is_network_bound = self.bottleneck.as_ref().is_some_and(Bottleneck::has_lasting_queue)
            && !self.encoding.is_shrinking_puts();
        let (slot, stamp) = (put.target.address as u8, put.stamp);
        let header = PutHeader { slot, len, offset, stamp, is_network_bound };
        let source = put.source.address.expose_provenance();
        let outgoing = Outgoing {
            header,
            source,
            op: put.op,
            may_lend,
            is_polled: put.target.key != 0,
            checksum: None,
        };
        let is_taken = if !self.inlining.takes(put.source.len, Instant::now)
            && let Some(streams) = self.streams_for_put()
        {
            // SAFETY: the source stays valid until the put is sent and, if it may be lent, has
            // landed, or until the link is dropped, which drops the streams.
            unsafe { streams.add(outgoing) }
        } else {
            // SAFETY: the source stays valid until the put is reported sent, which follows the
            // outbox's last use of it, or until the link is dropped, which drops the outbox.
            self.sent_inline.len() < INLINE_PUTS && unsafe { self.outbox.add_put(outgoing) }
        };
        if is_taken && let Some(bottleneck) = &mut self.bottleneck {
            bottleneck.handle_put(len as usize, Instant::now);
        }
        Ok(if is_taken { Posted::Yes } else { Posted::Busy })
    }

    #[cold]
    fn open_streams(&mut self) {
        let Some(origin) = self.origin.as_deref_mut() else { return };
        let now = Instant::now();
        if now < origin.next_stream_attempt {
            return;
        }
        let Origin { connector, link, wanted_streams, pools, .. } = origin;
        let round_trip = self.least_round_trip;
        match OutboundStreams::open(
            connector,
            *link,
            *wanted_streams,
            round_trip,
            pools,
            &self.shared,
            &self.encoding,
        ) {
            Ok(streams) => self.outbound = Some(Box::new(streams)),
            Err(cause) => {
                log_failure_to_open(&cause);
                origin.next_stream_attempt = now + STREAM_RETRY;
            }
        }
    }

    #[inline]
    fn find_bottleneck(&mut self) {
        let Some(mut bottleneck) = self.bottleneck.take_if(|it| it.is_looking()) else { return };
        let queued = || {
            let of_streams = self.outbound.as_ref().map_or(0, |it| it.queued_for_network());
            socket::queued_for_network(&self.control) + of_streams
        };
        let acknowledged = || self.acknowledged_bytes().unwrap_or(0);
        if let Some(is_network) = bottleneck.look(Instant::now(), queued, acknowledged)
            && self.may_compress
            && self.settings.compression.is_none()
        {
            self.encoding.set_compression(is_network);
        }
        self.bottleneck = Some(bottleneck);
    }

    fn has_buffers(&self) -> bool {
        self.outbox.has_buffer()
            || self.wire.has_buffers()
            || self.inbox.as_ref().is_some_and(Inbox::has_buffer)
    }

    fn tend_buffers(&mut self, now: Duration) {
        if !self.has_buffers() || self.depends_on_peer() {
            self.idle_buffers_since = None;
        } else if now >= *self.idle_buffers_since.get_or_insert(now) + BUFFER_TIME {
            self.idle_buffers_since = None;
            self.outbox.shrink();
            self.wire.shrink();
            self.inbox.as_mut().map(Inbox::shrink);
        }
    }

    /// The first round trips may have met a queue, and made a short path seem long.
    fn measure_path(&mut self) -> Result<()> {
        let round_trip = socket::least_round_trip(&self.control);
        self.least_round_trip = round_trip;
        if round_trip >= LONG_PATH {
            return Ok(());
        }
        suit_control(&self.control, &self.settings, round_trip)?;
        self.path.patience = self.settings.patience_for(round_trip);
        if let Some(streams) = &mut self.outbound {
            streams.handle_short_path(round_trip)?;
        }
        let probes = self.settings.keepalive_probes_for(round_trip);
        self.inbound.as_mut().map_or(Ok(()), |streams| streams.set_keepalive_probes(probes))
    }

    fn tend_streams(&mut self, now: Duration) -> Result<()> {
        self.shared.check_unexpected_close()?;
        if let Some(streams) = &mut self.inbound {
            streams.tend();
        }
        if let (Some(streams), Some(origin)) = (&mut self.outbound, &mut self.origin) {
            if streams.were_refused() {
                origin.next_stream_attempt = Instant::now() + STREAM_RETRY;
                self.outbound = None;
            } else if streams.tend(now)? {
                self.past_bytes += streams.acknowledged_bytes();
                self.past_retransmits += streams.retransmits();
                self.outbound = None;
            }
        }
        if !self.has_streams() {
            self.shared.shrink();
            self.stream_events.shrink_to_fit();
        }
        Ok(())
    }

    fn tend_path(&mut self, now: Duration) -> Result<()> {
        let status = SendStatus::of(&self.control);
        let is_drained = self.outbox.is_empty() && status.unacknowledged == 0;
        self.has_unacknowledged &= !is_drained;
        let way_to_listener = self.origin.as_ref().map(|origin| (&origin.connector, origin.link));
        self.path.check(now, &status, way_to_listener)?;
        let needs_watching = self.depends_on_peer() || self.is_control_only;
        if is_drained && needs_watching && self.path.ping_is_due() {
            self.outbox.add_ping();
            self.write();
            // Nobody waits for a ping to be delivered, and `path` awaits its acknowledgement.
            self.has_unacknowledged = false;
            self.path.handle_ping_sent();
        }
        Ok(())
    }

    /// The bytes that the control socket has delivered.
    #[cfg(test)]
    pub(crate) fn control_bytes(&self) -> u64 {
        SendStatus::of(&self.control).progress.acknowledged_bytes
    }

    fn has_streams(&self) -> bool {
        self.outbound.is_some() || self.inbound.as_ref().is_some_and(|it| !it.is_empty())
    }

    /// Whether something is awaited from the peer, or may be in flight beside the control socket.
    fn depends_on_peer(&self) -> bool {
        self.exposed > 0 || self.awaits_first_note || self.has_streams()
    }
}

fn suit_control(control: &Connected, settings: &Settings, round_trip: Duration) -> Result<()> {
    settings.suit_path(control, round_trip);
    Ok(socket::keep_alive(control, CONTROL_KEEPALIVE, settings.keepalive_probes_for(round_trip))?)
}

/// Passes the control socket's frames straight to the engine.
struct ControlRecipient<'a, S> {
    shared: &'a StreamShared,
    exposed: usize,
    awaits_first_note: &'a mut bool,
    sink: &'a mut S,
}

// SAFETY: an exposure is writable until it is withdrawn, and `withdraw` drops the inbox if a claim
// is open then.
unsafe impl<S: FnMut(Event<'_>)> Recipient for ControlRecipient<'_, S> {
    #[inline]
    fn note(&mut self, note: &[u8]) -> Result<()> {
        *self.awaits_first_note = false;
        (self.sink)(Event::Note(note));
        Ok(())
    }

    fn claim(&mut self, put: PutHeader) -> Result<Destination> {
        self.shared.claim(put)
    }

    fn landed(&mut self, put: PutHeader) -> Result<()> {
        (self.sink)(self.shared.release(put, false));
        Ok(())
    }

    fn may_be_refused(&self) -> bool {
        *self.awaits_first_note
    }

    fn expects_put(&self) -> bool {
        self.exposed > 0
    }
}

// SAFETY: the caller's memory is touched within a call of the link, by a worker, or by the kernel
// through pages lent to a stream. Dropping the streams fences the workers, and dropping a
// `Retraction` waits for the pages. Every buffer that the GPU may poll is filled by `copy_in_order`.
unsafe impl Link for TcpLink {
    type Key = ();

    #[inline]
    fn tell(&mut self, note: &[u8]) -> Result<Posted> {
        if note.len() >= LONG_NOTE_BYTES && self.outbox.is_empty() && self.write_error.is_none() {
            self.has_unacknowledged = true;
            self.write_error =
                self.outbox.write_note(note, self.control.as_raw_fd(), &mut self.wire).err();
            return Ok(Posted::Yes);
        }
        if !self.outbox.add_note(note) {
            self.write();
            if !self.outbox.add_note(note) {
                return Ok(Posted::Busy);
            }
        }
        Ok(Posted::Yes)
    }

    unsafe fn expose(&mut self, slot: u8, buffer: Span<'_, ()>) -> Result<Target> {
        self.exposed += 1;
        let is_polled = buffer.len <= self.polled_bytes;
        self.shared.expose(slot, buffer.address.expose_provenance(), buffer.len as u32, is_polled);
        Ok(Target { address: slot.into(), key: is_polled.into() })
    }

    fn withdraw(&mut self, slot: u8) {
        self.exposed -= 1;
        if !self.shared.withdraw(slot) {
            self.inbound = None;
            self.inbox = None;
            self.shared.fail(error!(Remote, "the peer kept writing to a finished buffer"));
        }
    }

    #[inline]
    unsafe fn put(&mut self, put: Put<'_, ()>) -> Result<Posted> {
        // SAFETY: the caller keeps the source until the put has landed, unless `has_copied_puts`
        // is true. Then it is not lent, and so is needed only until the put is sent.
        unsafe { self.add_put(put, !self.has_copied_puts()) }
    }

    #[inline]
    fn push(&mut self) -> Result<bool> {
        if let Some(streams) = &mut self.outbound {
            streams.start()?;
        }
        self.write();
        Ok(self.outbox.is_empty())
    }

    #[inline]
    fn poll(&mut self, sink: &mut impl FnMut(Event<'_>)) -> Result<()> {
        self.find_bottleneck();
        self.write();
        if let Some(streams) = &mut self.outbound {
            streams.drive();
        } else if let Some(streams) = &mut self.inbound {
            streams.drive(self.exposed > 0);
        }
        self.sent_inline.drain(..).for_each(|op| sink(Event::Sent(op)));
        let failure =
            self.shared.collect(&mut self.stream_events).or_else(|| self.write_error.clone());
        self.stream_events.drain(..).for_each(&mut *sink);
        // Even after a failure elsewhere, the control socket may hold the peer's last notes.
        let read = self.read(sink);
        let Some(failure) = failure else { return read };
        match read {
            Ok(()) => self.read_last_notes(sink),
            // A refusal explains why the write failed.
            Err(refusal) if refusal.kind() == ErrorKind::Usage => return Err(refusal),
            Err(_) => {}
        }
        Err(failure)
    }

    fn tend(&mut self, now: Duration) -> Result<()> {
        if self.least_round_trip >= LONG_PATH {
            self.measure_path()?;
        }
        self.tend_streams(now)?;
        self.tend_buffers(now);
        self.tend_path(now)
    }

    fn arm(&mut self) -> Readiness<'_> {
        Readiness::Descriptor(self.control.as_fd())
    }

    fn is_quiet(&self) -> bool {
        let has_output = !self.outbox.is_empty() || self.has_unacknowledged;
        let has_reports =
            !self.sent_inline.is_empty() || self.write_error.is_some() || self.shared.has_reports();
        let is_idle = !has_output && !has_reports && !self.has_buffers();
        is_idle && !self.depends_on_peer() && self.path.is_quiet()
    }

    fn is_delivered(&self) -> bool {
        self.outbox.is_empty()
            && (!self.has_unacknowledged || socket::unacknowledged(self.control.as_raw_fd()) == 0)
    }

    fn poll_close(&mut self) -> bool {
        self.inbound = None;
        if let Some(mut streams) = self.outbound.take() {
            self.retraction = Some(streams.close());
        }
        self.retraction.as_mut().is_none_or(Retraction::is_complete)
    }

    #[inline]
    fn least_round_trip(&self) -> Option<Duration> {
        Some(self.least_round_trip)
    }

    /// Lent pages come back a round trip later, which on a long path costs more than a copy. A
    /// path that has seemed short is not measured again, so a link that copies now always has.
    #[inline]
    fn has_copied_puts(&self) -> bool {
        self.least_round_trip >= LONG_PATH
    }

    fn wants_puts(&self) -> bool {
        let is_in_doubt = |it: &Bottleneck| it.is_in_doubt(Instant::now());
        self.encoding.is_shrinking_puts()
            || (self.may_compress && self.bottleneck.as_ref().is_some_and(is_in_doubt))
    }

    fn acknowledged_bytes(&self) -> Option<u64> {
        let of_streams = self.outbound.as_ref().map_or(0, |streams| streams.acknowledged_bytes());
        Some(socket::acknowledged_bytes(&self.control) + of_streams + self.past_bytes)
    }

    fn bytes_read(&self) -> u64 {
        self.inbox.as_ref().map_or(0, Inbox::bytes_read)
    }

    fn retransmits(&self) -> u64 {
        let of_streams = self.outbound.as_ref().map_or(0, |streams| streams.retransmits());
        socket::retransmits(self.control.as_raw_fd()) + of_streams + self.past_retransmits
    }

    fn wire_counts(&self) -> WireCounts {
        let mut counts = WireCounts::default();
        (counts.bytes_before_compression, counts.bytes_after_compression) =
            self.encoding.compressed_bytes();
        counts.corrupt_frames = self.shared.corrupt_frames();
        counts
    }
}

// SAFETY: `shared` holds the placer, and every stream and the inbox write only between its `claim`,
// which places a put, and its `release`, which reports it filled.
unsafe impl Stageable for TcpLink {
    fn expose_staged(&mut self, slot: u8, len: usize, placer: Arc<dyn Placer>) -> Result<Target> {
        self.exposed += 1;
        self.shared.expose_staged(slot, len as u32, placer);
        Ok(Target { address: slot.into(), key: 0 })
    }

    unsafe fn put_staged(&mut self, put: Put<'_, ()>) -> Result<Posted> {
        // SAFETY: the source stays valid until the put is sent, and is not lent.
        unsafe { self.add_put(put, false) }
    }
}
