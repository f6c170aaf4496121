//! Channels on an in-memory network that delivers at once.

use std::time::Duration;
use weft_core::fabric::{Address, Tuning};
use weft_core::{Device, ErrorKind, Result};
use weft_oob::{CLOSE_GRACE, Channel, HangUpDetector, Listener, Network, RacingDial};
use weft_sim::Sim;

const START: Duration = Duration::ZERO;
const MUCH_LATER: Duration = Duration::from_secs(60);

fn network() -> Network<Sim> {
    let interfaces = ["a", "b"].map(Device::new).into();
    Network::new(Sim::new(&weft_sim::Network::instant(), interfaces, Tuning::new(0, 1)))
}

fn dial(network: &Network<Sim>, addresses: &[Address]) -> Result<Channel<Sim>> {
    let mut dial = RacingDial::new(network, vec![0, 1], addresses.into());
    (0..10).find_map(|_| dial.poll(network, START).transpose()).expect("the dial ends")
}

#[test]
fn an_overdue_caller_is_dropped_only_if_it_has_sent_nothing() {
    let network = network();
    let (mut listener, addresses) = Listener::open(&network, &[0]).unwrap();
    let [mut silent, mut prompt] = [(); 2].map(|()| dial(&network, &addresses).unwrap());
    listener.accept(&network, START).unwrap();
    assert!(listener.next_request(START).is_none());
    silent.receive(|_| {}).unwrap();

    prompt.send_first(b"hello").unwrap();
    assert_eq!(listener.next_request(MUCH_LATER).unwrap().1, b"hello");
    assert!(listener.next_request(MUCH_LATER).is_none());
    assert!(silent.receive(|_| {}).is_err());
}

#[test]
fn a_flood_of_silent_callers_displaces_the_oldest_and_blocks_nobody() {
    let network = network();
    let (mut listener, addresses) = Listener::open(&network, &[0]).unwrap();
    let mut call = || {
        let caller = dial(&network, &addresses).unwrap();
        listener.accept(&network, START).unwrap();
        caller
    };
    let mut callers: Vec<_> = (0..600).map(|_| call()).collect();
    callers[599].send_first(b"hello").unwrap();
    let _served = listener.next_request(START).unwrap();
    let is_open: Vec<_> = callers.iter_mut().map(|it| it.receive(|_| {}).is_ok()).collect();
    assert_eq!(is_open, [[false; 88].as_slice(), &[true; 512]].concat());
}

#[test]
fn only_a_refusal_at_the_address_that_worked_last_means_that_the_peer_is_gone() {
    let network = network();
    let (first, first_address) = Listener::open(&network, &[0]).unwrap();
    let (second, second_address) = Listener::open(&network, &[1]).unwrap();
    let both = [first_address.clone(), second_address].concat();
    drop(first);
    dial(&network, &both).unwrap();
    assert_eq!(dial(&network, &first_address).err().unwrap().kind(), ErrorKind::Remote);
    drop(second);
    assert_eq!(dial(&network, &both).err().unwrap().kind(), ErrorKind::Refused);
}

#[test]
fn a_hang_up_is_reported_after_the_grace_and_loses_no_request() {
    let network = network();
    let (mut listener, addresses) = Listener::open(&network, &[0]).unwrap();
    let mut caller = dial(&network, &addresses).unwrap();
    listener.accept(&network, START).unwrap();
    caller.send_first(b"hello").unwrap();
    drop(caller);
    let mut detector = HangUpDetector::new(listener.next_request(START).unwrap().0);
    detector.check(MUCH_LATER).unwrap();
    detector.check(MUCH_LATER + CLOSE_GRACE).unwrap();
    assert!(detector.check(MUCH_LATER + 2 * CLOSE_GRACE).is_err());
}
