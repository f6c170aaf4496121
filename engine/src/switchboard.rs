//! One listener a device, shared by all connections. Each caller's greeting says whose it is.

use crate::connection::{Arrival, Mailbox, Opened, Receiving, Role};
use crate::host::{Host, Topic};
use crate::rails::dialer::read_greeting;
use crate::rails::topology::Candidate;
use crate::wire::Secret;
use crate::wire::greeting::{Door, Greeting, Hello, Introduction};
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::Duration;
use weft_core::fabric::{Address, Fabric, Link, Posted};
use weft_core::{Context, DeviceId, Result, error, info, lock, warn};

/// With more links than this waiting to greet, the oldest is dropped. A real peer dials again.
const MAX_CALLERS: usize = 512;
const GREETING_DEADLINE: Duration = Duration::from_secs(10);

/// An end's devices, and how it presents them to its peer.
#[derive(Clone)]
pub struct Seat {
    pub candidates: Vec<Candidate>,
    pub introduction: Introduction,
}

struct Caller<L> {
    link: L,
    device: DeviceId,
    since: Duration,
    /// It has its answer, and stays open only so that the answer arrives.
    answered: bool,
}

enum Invitation<F: Fabric> {
    Open(Seat),
    Taken(Opened<Receiving<F>>),
}

pub struct Switchboard<F: Fabric> {
    callers: VecDeque<Caller<F::Link>>,
    invitations: HashMap<Secret, Invitation<F>>,
    connections: HashMap<(Secret, Role), Weak<Mailbox<F>>>,
    listeners: Vec<Option<(F::Listener, Address)>>,
}

impl<F: Fabric> Switchboard<F> {
    pub fn new(devices: usize) -> Self {
        Self {
            callers: VecDeque::new(),
            invitations: HashMap::new(),
            connections: HashMap::new(),
            listeners: (0..devices).map(|_| None).collect(),
        }
    }

    /// Listens on the devices that a connection on `chosen` may use. One that works is enough.
    pub fn seat(&mut self, host: &Host<F>, chosen: &[DeviceId]) -> Result<Seat> {
        let (mut candidates, mut doors, mut first_failure) = (Vec::new(), Vec::new(), None);
        for candidate in host.candidates(chosen) {
            let listener = &mut self.listeners[candidate.device];
            if listener.is_none() {
                let name = host.device_name(candidate.device);
                match host
                    .fabric
                    .listen(candidate.device)
                    .context(|| format!("cannot listen on {name}"))
                {
                    Ok(opened) => *listener = Some(opened),
                    Err(error) if candidates.is_empty() => _ = first_failure.get_or_insert(error),
                    Err(error) => info!("{error}; going on without it"),
                }
            }
            if let Some((_, address)) = listener {
                candidates.push(candidate);
                let Candidate { near, plane, .. } = candidate;
                doors.push(Door { address: address.clone(), near, plane });
            }
        }
        if let Some(error) = first_failure {
            let Some(other) = candidates.first() else { return Err(error) };
            if host.may_warn(Topic::Trouble) {
                warn!("{error}; new connections use {} instead", host.device_name(other.device));
            }
        }
        let eager_limit = host.tuning.eager_limit;
        Ok(Seat {
            candidates,
            introduction: Introduction { name: host.name.clone(), eager_limit, doors },
        })
    }

    pub fn invite(&mut self, token: Secret, seat: Seat) {
        self.invitations.insert(token, Invitation::Open(seat));
    }

    /// The connection that used `token`, once one has.
    pub fn claim(&mut self, token: Secret) -> Result<Option<Opened<Receiving<F>>>> {
        match self.invitations.get(&token) {
            Some(Invitation::Open(_)) => Ok(None),
            Some(Invitation::Taken(_)) => Ok(self.revoke(token)),
            None => Err(error!(
                Usage,
                "this listener has had its one connection, or was left unasked for too long; listen again"
            )),
        }
    }

    /// Ends an invitation, and returns any connection that nobody claimed.
    pub fn revoke(&mut self, token: Secret) -> Option<Opened<Receiving<F>>> {
        match self.invitations.remove(&token)? {
            Invitation::Open(_) => None,
            Invitation::Taken(end) => Some(end),
        }
    }

    pub fn enrol(&mut self, connection: Secret, role: Role, mailbox: &Arc<Mailbox<F>>) {
        self.connections.insert((connection, role), Arc::downgrade(mailbox));
    }

    pub fn forget_closed(&mut self) {
        self.connections.retain(|_, mailbox| mailbox.strong_count() > 0);
    }

    pub fn has_invitations(&self) -> bool {
        !self.invitations.is_empty()
    }

    pub fn hang_up(&mut self) {
        self.callers.clear();
        self.listeners.fill_with(|| None);
    }

    /// The device that was chosen for the open invitation `token`.
    pub fn chosen(&self, token: Secret) -> Option<DeviceId> {
        match self.invitations.get(&token)? {
            Invitation::Open(seat) => Some(seat.candidates[0].device),
            Invitation::Taken(_) => None,
        }
    }

    /// Takes new links and answers their greetings. `opened` sees each new connection. After
    /// serving all, it fails if the listener of a device that `matters` has.
    pub fn poll(
        &mut self,
        host: &Arc<Host<F>>,
        matters: impl Fn(DeviceId) -> bool,
        mut opened: impl FnMut(&Opened<Receiving<F>>),
    ) -> Result<()> {
        let now = host.now();
        let accepted = self.accept(host, now, matters);
        for _ in 0..self.callers.len() {
            let Some(mut caller) = self.callers.pop_front() else { break };
            match read_greeting(&mut caller.link) {
                Ok(None) if now < caller.since + GREETING_DEADLINE => {
                    self.callers.push_back(caller)
                }
                Ok(Some(greeting)) if !caller.answered => {
                    if let Err(error) = self.answer(host, caller, greeting, &mut opened) {
                        info!("dropped a caller: {error}");
                    }
                }
                _ => {}
            }
        }
        accepted
    }

    fn accept(
        &mut self,
        host: &Host<F>,
        now: Duration,
        matters: impl Fn(DeviceId) -> bool,
    ) -> Result<()> {
        let mut outcome = Ok(());
        for (device, listener) in self.listeners.iter_mut().enumerate() {
            let Some((listener, _)) = listener else { continue };
            // The bound leaves every new link at least one poll before it can be pushed out.
            for _ in 0..MAX_CALLERS / 16 {
                match host.fabric.poll_accept(listener) {
                    Ok(Some(link)) => {
                        if self.callers.len() == MAX_CALLERS {
                            self.callers.pop_front();
                        }
                        self.callers.push_back(Caller {
                            link,
                            device,
                            since: now,
                            answered: false,
                        });
                        host.hurry();
                    }
                    Err(error) if matters(device) => {
                        outcome = Err(error)
                            .context(|| format!("cannot accept on {}", host.device_name(device)));
                        break;
                    }
                    Ok(None) | Err(_) => break,
                }
            }
        }
        outcome
    }

    fn mailbox(&self, connection: Secret, role: Role) -> Option<Arc<Mailbox<F>>> {
        self.connections.get(&(connection, role))?.upgrade().filter(|mailbox| mailbox.is_open())
    }

    fn answer(
        &mut self,
        host: &Arc<Host<F>>,
        mut caller: Caller<F::Link>,
        greeting: Greeting,
        opened: &mut impl FnMut(&Opened<Receiving<F>>),
    ) -> Result<()> {
        let reply = match greeting {
            Greeting::Hello(hello) => {
                if let Some(mailbox) = self.mailbox(hello.connection, Role::Receiver) {
                    // The sender may name the link as soon as it is welcomed, so it must be in
                    // the mailbox by the time that the connection can look there.
                    let mut arrivals = lock(&mailbox.arrivals);
                    if !mailbox.is_open() {
                        // It has just ended, and would hold the link open without ever serving it.
                        return Ok(());
                    }
                    say(&mut caller.link, &mailbox.welcome())?;
                    arrivals.push(arrival(caller, &hello));
                    mailbox.ring();
                    return Ok(());
                }
                match self.invitations.get(&hello.token) {
                    Some(Invitation::Open(seat)) if hello.epoch == 0 => {
                        let end = Receiving::open(host, seat.clone(), &hello, |introduction| {
                            say(
                                &mut caller.link,
                                &Greeting::Welcome { opened: true, host: introduction.clone() },
                            )?;
                            Ok(arrival(caller, &hello))
                        })?;
                        opened(&end);
                        self.enrol(hello.connection, Role::Receiver, &end.cell().mailbox);
                        self.invitations.insert(hello.token, Invitation::Taken(end));
                        return Ok(());
                    }
                    _ => Greeting::Unknown,
                }
            }
            Greeting::Knock { connection, generations } => {
                match self.mailbox(connection, Role::Sender) {
                    Some(mailbox) => {
                        lock(&mailbox.arrivals).push(Arrival::Knock(generations));
                        mailbox.ring();
                        mailbox.welcome()
                    }
                    None => Greeting::Unknown,
                }
            }
            Greeting::Welcome { .. } | Greeting::Unknown => return Ok(()),
        };
        say(&mut caller.link, &reply)?;
        self.callers.push_back(Caller { answered: true, ..caller });
        Ok(())
    }
}

fn arrival<L>(caller: Caller<L>, hello: &Hello) -> Arrival<L> {
    let Caller { link, device, .. } = caller;
    Arrival::Link { link, device, rail: hello.rail, generation: hello.generation }
}

fn say(link: &mut impl Link, greeting: &Greeting) -> Result<()> {
    match link.tell(&greeting.encode())? {
        Posted::Yes => link.push().map(drop),
        Posted::Busy => Err(error!(System, "its link had no room for a first note")),
    }
}
