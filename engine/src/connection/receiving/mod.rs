//! The receiving end. It takes the links that the sender dials, and follows its epochs.

mod flushing;
mod notes;
mod recovery;
mod session;

use super::flushes::Flushes;
use super::{Arrival, Debt, End, Life, Opened, Role, mention};
use crate::flow::{Activity, Inbound, Loan, MAX_MESSAGE, Unfinished, Urgency};
use crate::host::Host;
use crate::rails::dialer::Dialer;
use crate::rails::{MAX_RAILS, RailSet};
use crate::registry;
use crate::status::RailView;
use crate::switchboard::Seat;
use crate::wire::greeting::{Door, Hello, Introduction};
use crate::wire::record::{Generations, Record};
use session::{Ending, Session};
use std::sync::Arc;
use std::time::Duration;
use weft_core::fabric::{Event, Fabric, Link, NOTE_BYTES, SLOTS, Target};
use weft_core::transport::{Buffer, MAX_GROUP, Request};
use weft_core::{ByteQueue, DeviceId, Result, error};

struct Joined<L> {
    link: L,
    device: DeviceId,
    /// What the link returned for each exposed slot, for when it is credited again.
    targets: Box<[Target; SLOTS]>,
}

pub struct Receiving<F: Fabric> {
    links: [Option<Joined<F::Link>>; MAX_RAILS],
    /// Each rail's latest device.
    devices: [Option<DeviceId>; MAX_RAILS],
    /// The generation of each rail's link, or the least that a new one may have.
    generations: Generations,
    /// The rails that have a link, and those that the sender uses in this epoch.
    joined: RailSet,
    in_epoch: RailSet,
    /// The rails that had a link when the sender was last heard to begin an epoch.
    last_working: RailSet,
    /// The sender counts on a link that this end has lost.
    missing_from_epoch: bool,
    control: Option<usize>,
    session: Session,
    /// A note that the control link has not taken.
    note: ByteQueue,
    gathering_since: Option<Duration>,
    /// The base of a `Recovered` that is yet to be written.
    recovered: Option<u64>,
    bye_due: bool,
    said_bye: bool,
    /// Before this end leaves, the sender must hear of the buffers before this one.
    owed_before: u64,
    sender_doors: Vec<Door>,
    knocks: Vec<Dialer<F>>,
    life: Life<F>,
}

impl<F: Fabric> Receiving<F> {
    /// `welcome` answers the hello and gives up its link.
    pub fn open(
        host: &Arc<Host<F>>,
        mut seat: Seat,
        hello: &Hello,
        welcome: impl FnOnce(&Introduction) -> Result<Arrival<F::Link>>,
    ) -> Result<Opened<Self>> {
        if host.fabric.devices()[seat.candidates[0].device].reaches_gpu() {
            // The CPU cannot copy into GPU memory, and the sender cannot know which a buffer is.
            seat.introduction.eager_limit = 0;
        }
        let eager_limit = seat.introduction.eager_limit.min(hello.sender.eager_limit);
        let first_link = welcome(&seat.introduction)?;
        let mut end = Self {
            links: Default::default(),
            devices: Default::default(),
            generations: Generations::default(),
            joined: RailSet::EMPTY,
            in_epoch: RailSet::only(hello.rail),
            last_working: RailSet::only(hello.rail),
            missing_from_epoch: false,
            control: Some(hello.rail),
            session: Session::new(Inbound::new(eager_limit, hello.first_sequence)),
            note: ByteQueue::new(NOTE_BYTES),
            gathering_since: None,
            recovered: None,
            bye_due: false,
            said_bye: false,
            owed_before: 0,
            sender_doors: hello.sender.doors.clone(),
            knocks: Vec::new(),
            life: Life::new(
                host,
                Role::Receiver,
                hello.connection,
                seat,
                &hello.sender.doors[0].address,
            ),
        };
        end.life.peer_name.clone_from(&hello.sender.name);
        end.admit(first_link);
        Ok(Opened::new(end))
    }

    /// # Safety
    /// As for [`Receiver::receive`](weft_core::transport::Receiver::receive).
    #[inline]
    pub unsafe fn receive(&mut self, group: &[Buffer]) -> Result<Option<Request>> {
        if !(1..=MAX_GROUP).contains(&group.len()) {
            return Err(error!(
                Argument,
                "a receive takes 1 to {MAX_GROUP} buffers, not {}",
                group.len()
            ));
        }
        // What a departed sender did send is still delivered.
        if !self.session.flow.holds_messages() {
            self.life.check()?;
        }
        // SAFETY: the caller's promise. No message is longer, so the rest of a buffer is moot.
        let borrow = |buffer: &Buffer| unsafe {
            registry::borrow(&self.life.host.fabric, buffer, buffer.len.min(MAX_MESSAGE))
        };
        let loan = borrow(&group[0])?;
        // A bad buffer must fail the call before any of the group is posted.
        if group.len() > 1 {
            group[1..].iter().try_for_each(|buffer| borrow(buffer).map(drop))?;
        }
        let sender_has_credits = self.session.flow.awaits_puts();
        let Some(request) = self.session.flow.begin(group.len()) else { return Ok(None) };
        // SAFETY: the caller's promise, and a failed connection is given no more messages.
        let mut added = unsafe { self.session.flow.add(request, loan, group[0].tag) };
        for buffer in &group[1..] {
            let loan = borrow(buffer)?;
            // SAFETY: as above.
            added = added.and(unsafe { self.session.flow.add(request, loan, buffer.tag) });
        }
        match added {
            Err(fault) => self.fault(fault),
            // Credits for a run of receives share one note, which the first `test` sends.
            Ok(()) if sender_has_credits || !self.session.flow.posting_makes_news() => {}
            Ok(()) => self.report(self.session.flow.owes_much()),
        }
        Ok(Some(request))
    }

    #[inline]
    fn live(&self) -> RailSet {
        self.joined.and(self.in_epoch)
    }

    #[inline]
    fn joined(&mut self, rail: usize) -> &mut Joined<F::Link> {
        self.links[rail].as_mut().expect("a joined rail has a link")
    }

    /// Polls the links that may bring something, or `all`, and sends what is owed.
    #[inline(always)]
    fn progress(&mut self, all: bool) {
        let Session { flow, flushes, .. } = &self.session;
        let only_notes =
            !all && !flow.awaits_puts() && flushes.is_empty() && self.joined == self.in_epoch;
        match self.control {
            Some(control) if only_notes => self.poll_rail(control, true),
            _ => self.poll_every_rail(),
        }
        self.report(false);
    }

    #[inline(never)]
    fn poll_every_rail(&mut self) {
        for rail in self.joined {
            self.poll_rail(rail, Some(rail) == self.control);
        }
        if !self.session.flushes.is_empty() {
            self.post_flushes();
        }
    }

    #[inline(always)]
    fn poll_rail(&mut self, rail: usize, is_control: bool) {
        let (session, Some(joined)) = (&mut self.session, &mut self.links[rail]) else { return };
        // Only a closure that is an argument can take an attribute.
        let polled = joined.link.poll(&mut std::convert::identity(
            #[inline(always)]
            move |event: Event<'_>| session.on_event(event, rail, is_control),
        ));
        while let Some((slot, rails)) = self.session.flow.next_withdrawal() {
            rails.for_each(|rail| self.joined(rail).link.withdraw(slot));
        }
        if polled.is_err() || self.session.recover.is_some() || self.session.ending.is_some() {
            self.on_news(rail, polled);
        }
    }

    #[cold]
    fn on_news(&mut self, rail: usize, polled: Result<()>) {
        let recover = self.session.recover.take();
        match self.session.ending.take() {
            Some(Ending::Bye) => {
                self.bye_due = true;
                self.report(true);
                return self.fail(self.life.peer_closed());
            }
            Some(Ending::Fault(fault)) => return self.fault(fault),
            None => {}
        }
        match (polled, recover) {
            (Err(error), _) => self.lose(rail, error),
            (Ok(()), Some((recover, control))) => self.begin_epoch(recover, control),
            (Ok(()), None) => {}
        }
    }
}

impl<F: Fabric> End for Receiving<F> {
    type Fabric = F;

    fn life(&mut self) -> &mut Life<F> {
        &mut self.life
    }

    fn tick(&mut self, now: Duration) {
        self.collect_arrivals();
        self.progress(true);
        let periodic = self.life.should_tend(now);
        for rail in self.joined.filter(|_| periodic) {
            if let Some(Err(error)) = self.links[rail].as_mut().map(|joined| joined.link.tend(now))
            {
                self.lose(rail, error);
            }
        }
        if periodic {
            self.report_losses();
        }
        if self.life.is_closing() && (periodic || !std::mem::replace(&mut self.said_bye, true)) {
            self.bye_due = true;
        }
        let owed = periodic && self.session.flow.owes_acknowledgement();
        self.report(owed || self.urgency() != Urgency::None);
        if self.joined.is_empty() && self.life.failure.is_none() {
            self.knock(now);
        }
    }

    #[inline]
    fn test(&mut self, request: Request, sizes: &mut [usize; MAX_GROUP]) -> Result<Option<usize>> {
        if Flushes::owns(request) {
            return Ok(self.test_flush(request)?.then_some(0));
        }
        if !self.life.poll_closing_links() {
            self.progress(false);
            return Ok(None);
        }
        let mut count = self.session.flow.finish(request, sizes)?;
        if count.is_none() {
            // The sender may be waiting for a credit, so that goes before the poll.
            if self.session.flow.awaits_puts() {
                self.report(false);
            }
            self.progress(false);
            if !self.life.poll_closing_links() {
                return Ok(None);
            }
            count = self.session.flow.finish(request, sizes)?;
        }
        let Some(count) = count else { return self.life.check().map(|()| None) };
        self.life.count_message(sizes[0]);
        for &len in sizes.iter().take(count).skip(1) {
            self.life.count_message(len);
        }
        Ok(Some(count))
    }

    fn loans(&self) -> impl Iterator<Item = &Loan> {
        self.session.flow.loans().chain(self.session.flushes.loans())
    }

    fn last_word(&mut self, record: Record<'_>) {
        // Sends that did arrive should finish, so whatever is owed goes first.
        if record == Record::Bye {
            self.bye_due = true;
            self.report(true);
        } else if let Some(control) = self.control {
            mention(&mut self.joined(control).link, record);
        }
    }

    fn drop_links(&mut self) {
        self.knocks.clear();
        self.joined.for_each(|rail| self.drop_link(rail));
    }

    fn begin_leaving(&mut self) {
        self.owed_before = self.session.flow.filled_by_puts();
        if self.session.flow.owes_acknowledgement() || self.urgency() != Urgency::None {
            self.report(true);
        }
    }

    fn debt(&self) -> Debt {
        let control = self.control.and_then(|rail| self.links[rail].as_ref());
        match control {
            _ if self.session.settled >= self.owed_before => Debt::None,
            Some(Joined { link, .. }) if !self.missing_from_epoch => {
                let is_told = self.urgency() == Urgency::None;
                if is_told && link.is_delivered() { Debt::None } else { Debt::News }
            }
            _ => Debt::Delivery,
        }
    }

    fn is_at_rest(&self) -> bool {
        let whole =
            self.control.is_some() && self.joined == self.in_epoch && !self.missing_from_epoch;
        whole && !self.life.is_closing()
    }

    fn activity(&self) -> Activity {
        self.session.flow.activity()
    }

    fn unfinished(&self) -> Unfinished {
        self.session.flow.unfinished()
    }

    fn rails(&self) -> impl Iterator<Item = RailView<'_, F::Link>> {
        (0..MAX_RAILS).filter_map(|rail| {
            let (device, counters) = (self.devices[rail]?, self.session.counters[rail]);
            let link = self.links[rail].as_ref().map(|joined| &joined.link);
            Some(RailView { rail, device, counters, link })
        })
    }
}
