//! The sending end. It dials every link and leads every recovery.

mod recovery;
mod session;
mod transmit;

use super::{Arrival, Debt, End, Life, Opened, Role, mention, tell_record};
use crate::flow::{Activity, Admission, Loan, Outbound, Unfinished};
use crate::host::Host;
use crate::rails::RailSet;
use crate::rails::dialer::Dialer;
use crate::rails::probation::Probation;
use crate::registry;
use crate::status::{RailCounters, RailView};
use crate::switchboard::Seat;
use crate::wire::Secret;
use crate::wire::handle::Invitation;
use crate::wire::record::Record;
use session::{Errand, News, Phase, Session};
use std::sync::Arc;
use std::time::Duration;
use weft_core::fabric::{Fabric, Link, Posted, Tuning};
use weft_core::transport::{Buffer, MAX_GROUP, Request};
use weft_core::{Qos, Result, error, lock};

/// Over several rails, pieces are at most this long, so that even one message is shared.
const STRIPE_PIECE: usize = 128 << 10;

struct Rail<F: Fabric> {
    link: Option<F::Link>,
    dialer: Dialer<F>,
    probation: Probation,
    counters: RailCounters,
}

pub struct Sending<F: Fabric> {
    rails: Vec<Rail<F>>,
    /// The rails that have a link, and those of them that take pieces.
    live: RailSet,
    carrying: RailSet,
    session: Session,
    token: Secret,
    qos: Qos,
    /// A send has been declined since the last was taken.
    declined: bool,
    /// Before this end leaves, the eager messages before this one must be delivered.
    owed_before: u64,
    life: Life<F>,
}

impl<F: Fabric> Sending<F> {
    pub fn open(
        host: &Arc<Host<F>>,
        seat: Seat,
        id: Secret,
        invitation: Invitation,
        qos: Qos,
    ) -> Result<Opened<Self>> {
        let flow = Outbound::new(host.tuning.eager_limit, host.simulation.first_sequence);
        let mut end = Self {
            rails: Vec::new(),
            live: RailSet::EMPTY,
            carrying: RailSet::EMPTY,
            session: Session::new(flow),
            token: invitation.token,
            qos,
            declined: false,
            owed_before: 0,
            life: Life::new(host, Role::Sender, id, seat, &invitation.doors[0].address),
        };
        end.plan_rails(&invitation.doors);
        if end.rails.is_empty() {
            let (device, peer) =
                (host.device_name(end.life.candidates[0].device), &end.life.peer_address);
            return Err(error!(
                Usage,
                "{device} has no path to {peer}; choose devices of the same kind on both hosts"
            ));
        }
        Ok(Opened::new(end))
    }

    /// Whether the receiver has answered.
    pub fn poll_open(&mut self) -> Result<bool> {
        if !self.life.is_established && self.life.failure.is_none() {
            self.redial(self.life.host.now());
        }
        if !self.life.is_established {
            self.life.check()?;
        }
        Ok(self.life.is_established)
    }

    /// # Safety
    /// As for [`Sender::send`](weft_core::transport::Sender::send).
    #[inline]
    pub unsafe fn send(&mut self, buffer: &Buffer) -> Result<Option<Request>> {
        // SAFETY: the caller's promise.
        let loan = unsafe { registry::borrow(&self.life.host.fabric, buffer, buffer.len) }?;
        self.life.check()?;
        if self.session.phase == Phase::Running
            && self.session.has_only_eager_work()
            && let Some(control) = self.control()
            // SAFETY: the caller's promise.
            && let Some(request) = unsafe { self.session.flow.admit_uncredited(loan, buffer.tag) }
        {
            self.declined = false;
            self.dispatch_eager(control).unwrap_or_else(|error| self.lose(control, error));
            return Ok(Some(request));
        }
        // SAFETY: the caller's promise.
        unsafe { self.offer(loan, buffer.tag) }
    }

    /// All that [`transmit`](Self::transmit) would do when there is only eager work.
    #[inline(always)]
    fn dispatch_eager(&mut self, control: usize) -> Result<()> {
        let Rail { link, counters, .. } = &mut self.rails[control];
        let link = link.as_mut().expect("a live rail has a link");
        let _ = self.session.tell_eager(link, counters)?;
        if link.push()? {
            self.session.flow.mark_dispatched();
        }
        Ok(())
    }

    /// # Safety
    /// As for [`send`](Self::send).
    #[inline(never)]
    unsafe fn offer(&mut self, loan: Loan, tag: i32) -> Result<Option<Request>> {
        // The first attempt does not poll, so that a small message costs one system call.
        for polled in [false, true] {
            self.life.check()?;
            let piece_len = self.piece_len(loan.len as usize);
            if self.session.phase == Phase::Running {
                // SAFETY: the caller's promise.
                match unsafe { self.session.flow.admit(loan, tag, piece_len) } {
                    Ok(Admission::Taken(request)) => {
                        self.declined = false;
                        self.transmit();
                        return Ok(Some(request));
                    }
                    Ok(Admission::NoCredit) => {
                        self.session.want_credits();
                        if polled
                            && self.life.host.tuning.defers_sends
                            && let Some(request) = self.session.flow.defer(loan, tag)
                        {
                            self.declined = false;
                            return Ok(Some(request));
                        }
                    }
                    Ok(Admission::Full) => {}
                    Err(fault) => self.fault(fault),
                }
            }
            if !polled {
                self.progress(false);
            }
        }
        self.declined = true;
        self.life.check().map(|()| None)
    }

    #[inline]
    fn piece_len(&self, message: usize) -> usize {
        let Tuning { piece_bytes, short_piece_bytes, least_share_bytes, .. } =
            self.life.host.tuning;
        let quarter = message.div_ceil(4);
        let len =
            short_piece_bytes.map_or(piece_bytes, |short| quarter.max(short).min(piece_bytes));
        if !self.carrying.has_several() {
            return len;
        }
        // With two pieces for each rail, the faster ones can take more.
        let share = |least: usize| message.div_ceil(2 * self.carrying.count()).max(least).max(1);
        least_share_bytes.map_or(len, share).min(len).min(STRIPE_PIECE)
    }

    /// The link of the lowest preferred rail carries the notes.
    #[inline]
    fn control(&self) -> Option<usize> {
        self.carrying.first()
    }

    /// Whether the peer's host holds every eager message, on a link that it is going to read.
    fn has_delivered_all(&self) -> bool {
        let link = self.control().and_then(|rail| self.rails[rail].link.as_ref());
        let is_told = self.session.phase == Phase::Running && self.session.flow.untold().is_none();
        is_told && link.is_some_and(Link::is_delivered)
    }

    /// Lets a receiver that has finished know that it may leave.
    fn tell_settled(&mut self) {
        let is_due = self.session.has_new_dones && self.session.phase == Phase::Running;
        let Some(control) = self.control().filter(|_| is_due) else { return };
        let link = self.rails[control].link.as_mut().expect("a live rail has a link");
        let told = tell_record(link, Record::Settled { buffer: self.session.flow.settled() });
        match told.and_then(|posted| link.push().map(|_| posted)) {
            Ok(posted) => self.session.has_new_dones = posted == Posted::Busy,
            Err(error) => self.lose(control, error),
        }
    }

    /// Polls the links that owe something, or `all`, and sends what can be sent.
    #[inline(never)]
    fn progress(&mut self, all: bool) {
        for rail in self.live {
            let is_control = Some(rail) == self.control();
            let session = &mut self.session;
            let wanted = all || is_control || session.flow.is_reading(rail);
            let Some(link) = self.rails[rail].link.as_mut().filter(|_| wanted) else { continue };
            let host = &self.life.host;
            let polled =
                link.poll(&mut |event| session.on_event(event, rail, is_control, || host.now()));
            if let Some(news) = self.session.news.take() {
                self.on_news(news);
            }
            if let Err(error) = polled {
                self.lose(rail, error);
            }
        }
        if let Some(len) = self.session.flow.deferred_len() {
            self.resume(len);
        }
        self.transmit();
    }

    fn resume(&mut self, len: usize) {
        if self.session.phase == Phase::Running {
            // The receiver may have stopped crediting since it was last asked.
            self.session.want_credits();
            let piece_len = self.piece_len(len);
            self.session.flow.resume(piece_len).unwrap_or_else(|fault| self.fault(fault));
        }
    }

    #[cold]
    fn on_news(&mut self, news: News) {
        match news {
            News::Recovered => {
                self.rails.iter_mut().for_each(|rail| rail.dialer.on_peer_answered());
                self.life
                    .on_recovered(self.carrying.map(|rail| self.rails[rail].dialer.route.device));
            }
            News::Lost(generations) => self.on_receiver_lost(generations),
            News::Bye => {
                self.last_word(Record::Bye);
                self.fail(self.life.peer_closed());
            }
            News::Fault(fault) => self.fault(fault),
        }
    }
}

impl<F: Fabric> End for Sending<F> {
    type Fabric = F;

    fn life(&mut self) -> &mut Life<F> {
        &mut self.life
    }

    fn tick(&mut self, now: Duration) {
        let arrivals = std::mem::take(&mut *lock(&self.life.mailbox.arrivals));
        for arrival in arrivals {
            if let Arrival::Knock(generations) = arrival {
                self.on_receiver_lost(generations);
            }
        }
        if self.life.is_closing() && self.session.bye == Errand::Idle {
            (self.session.bye, self.declined) = (Errand::Due, false);
        }
        // Polling comes first, so that a `Bye` is read before the closed link counts as lost.
        self.progress(true);
        if self.life.should_tend(now) {
            for rail in self.live {
                if let Some(Err(error)) = self.rails[rail].link.as_mut().map(|link| link.tend(now))
                {
                    self.lose(rail, error);
                }
            }
            self.tell_settled();
        }
        if self.life.failure.is_none() {
            self.redial(now);
        }
        self.transmit();
    }

    #[inline]
    fn test(&mut self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>> {
        let mut len = None;
        if self.life.poll_closing_links() {
            len = self.session.flow.finish(request)?;
        }
        if len.is_none() {
            self.progress(false);
            if !self.life.poll_closing_links() {
                return Ok(None);
            }
            len = self.session.flow.finish(request)?;
        }
        let Some(len) = len else { return self.life.check().map(|()| None) };
        self.life.count_message(len);
        sizes[0] = len;
        Ok(Some(1))
    }

    fn loans(&self) -> impl Iterator<Item = &Loan> {
        self.session.flow.loans()
    }

    fn last_word(&mut self, record: Record<'_>) {
        // A farewell must not overtake messages that are yet to be replayed.
        let in_order = self.session.phase == Phase::Running && self.session.flow.untold().is_none();
        let control = self.control().filter(|_| in_order || record != Record::Bye);
        if let Some(link) = control.and_then(|rail| self.rails[rail].link.as_mut()) {
            mention(link, record);
        }
    }

    fn drop_links(&mut self) {
        self.live.for_each(|rail| self.drop_link(rail));
        self.rails.iter_mut().for_each(|rail| rail.dialer.give_up());
        self.begin_epoch();
    }

    fn begin_leaving(&mut self) {
        self.owed_before = self.session.flow.unacknowledged().end;
        self.tell_settled();
    }

    fn debt(&self) -> Debt {
        let is_acknowledged = self.session.flow.unacknowledged().start >= self.owed_before;
        if is_acknowledged || self.has_delivered_all() { Debt::None } else { Debt::Delivery }
    }

    fn lost_sends(&self) -> u64 {
        let unacknowledged = self.session.flow.unacknowledged();
        unacknowledged.end.saturating_sub(unacknowledged.start.max(self.session.arrived_before))
    }

    fn is_at_rest(&self) -> bool {
        let content = |rail: &Rail<F>| {
            rail.link.is_some() || (!rail.dialer.route.near && rail.dialer.is_resting())
        };
        self.session.phase == Phase::Running
            && !self.life.is_closing()
            && self.rails.iter().all(content)
    }

    fn activity(&self) -> Activity {
        self.session.flow.activity(self.declined)
    }

    fn unfinished(&self) -> Unfinished {
        self.session.flow.unfinished()
    }

    fn rails(&self) -> impl Iterator<Item = RailView<'_, F::Link>> {
        let proven = self.rails.iter().enumerate().filter(|(_, rail)| rail.dialer.proven);
        proven.map(|(rail, Rail { link, dialer, counters, .. })| RailView {
            rail,
            device: dialer.route.device,
            counters: *counters,
            link: link.as_ref(),
        })
    }
}
