//! Runs the halving schedule on symbols, one for each line of memory.

use super::halving::{MAX_RECEIVES_FROM_PEER, all_reduce, peers, scratch};
use super::{Place, Space, Step};
use std::collections::{HashMap, VecDeque};
use weft_core::LINE;

/// The combination of one line of some ranks' inputs.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Symbol {
    line: usize,
    ranks: usize,
    /// A hash of which ranks they are, and one of the order in which they were combined.
    members: u64,
    order: u64,
}

#[derive(Clone, Copy, Default)]
struct Cell {
    symbol: Option<Symbol>,
    is_sent: bool,
}

struct Rank {
    steps: VecDeque<Step>,
    /// By space.
    memory: [Vec<Cell>; 3],
}

fn hash(value: u64) -> u64 {
    (value ^ value >> 29 ^ 1 << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23)
}

impl Rank {
    fn new(rank: usize, ranks: usize, len: usize) -> Self {
        let (mut steps, id) = (Vec::new(), hash(rank as u64));
        all_reduce(rank, ranks, len, &mut steps);
        for peer in peers(rank, ranks) {
            let is_from = |step: &&Step| matches!(step, Step::Receive(it) if it.peer == peer);
            assert!(steps.iter().filter(is_from).count() <= MAX_RECEIVES_FROM_PEER);
        }
        let mut memory =
            [len, len, scratch(len)].map(|it| vec![Cell::default(); it.div_ceil(LINE)]);
        for (line, cell) in memory[Space::Input as usize].iter_mut().enumerate() {
            cell.symbol = Some(Symbol { line, ranks: 1, members: id, order: id });
        }
        Self { steps: steps.into(), memory }
    }

    fn cells(&mut self, place: Place, len: usize) -> &mut [Cell] {
        assert!(len > 0 && place.at.is_multiple_of(LINE));
        &mut self.memory[place.space as usize][place.at / LINE..][..len.div_ceil(LINE)]
    }

    fn read(&mut self, place: Place, len: usize) -> Vec<Symbol> {
        self.cells(place, len).iter().map(|cell| cell.symbol.unwrap()).collect()
    }

    fn write(&mut self, place: Place, len: usize, symbols: impl IntoIterator<Item = Symbol>) {
        assert_ne!(place.space, Space::Input);
        for (cell, symbol) in self.cells(place, len).iter_mut().zip(symbols) {
            assert!(!cell.is_sent, "a send may still be reading {place:?}");
            cell.symbol = Some(symbol);
        }
    }
}

/// The messages on their way, with their lengths, by sender and receiver.
type Wires = HashMap<(usize, usize), VecDeque<(usize, Vec<Symbol>)>>;

/// Takes the next step of `ours` if it can.
fn step(rank: usize, ours: &mut Rank, wires: &mut Wires) -> Option<()> {
    match *ours.steps.front()? {
        Step::Send(sent) => {
            ours.cells(sent.place, sent.len).iter_mut().for_each(|cell| cell.is_sent = true);
            let wire = wires.get_mut(&(rank, sent.peer)).expect("it is a peer");
            wire.push_back((sent.len, ours.read(sent.place, sent.len)));
        }
        Step::Receive(received) => {
            let (len, symbols) = wires.get_mut(&(received.peer, rank)).unwrap().pop_front()?;
            let is_fresh = ours.cells(received.place, len).iter().all(|cell| cell.symbol.is_none());
            assert!(len == received.len && is_fresh, "{received:?} cannot be posted ahead");
            ours.write(received.place, len, symbols);
        }
        Step::Reduce { to, left, right, len, .. } => {
            let pairs = ours.read(left, len).into_iter().zip(ours.read(right, len));
            let combine = |(a, b): (Symbol, Symbol)| {
                assert_eq!(a.line, b.line);
                let (members, order) = (a.members.wrapping_add(b.members), hash(a.order) ^ b.order);
                Symbol { line: a.line, ranks: a.ranks + b.ranks, members, order: hash(order) }
            };
            ours.write(to, len, pairs.map(combine));
        }
        Step::Copy { to, from, len } => {
            let symbols = ours.read(from, len);
            ours.write(to, len, symbols);
        }
    }
    ours.steps.pop_front().map(drop)
}

/// Checks the output of every rank, and returns the order in which all its lines were combined.
fn check(ranks: usize, len: usize) -> u64 {
    let mut all: Vec<_> = (0..ranks).map(|rank| Rank::new(rank, ranks, len)).collect();
    let wire = |rank| peers(rank, ranks).into_iter().map(move |peer| ((rank, peer), [].into()));
    let mut wires: Wires = (0..ranks).flat_map(wire).collect();
    assert!(wires.keys().all(|&(from, to)| wires.contains_key(&(to, from))));
    while all.iter().any(|rank| !rank.steps.is_empty()) {
        let steps = all.iter_mut().enumerate().filter_map(|(rank, it)| step(rank, it, &mut wires));
        assert!(steps.count() > 0, "deadlock");
    }
    assert!(wires.values().all(VecDeque::is_empty));
    let members = (0..ranks as u64).map(hash).fold(0, u64::wrapping_add);
    let order = all[0].read(Space::Output.at(0), len)[0].order;
    for rank in &mut all {
        for (line, symbol) in rank.read(Space::Output.at(0), len).into_iter().enumerate() {
            assert_eq!(
                symbol,
                Symbol { line, ranks, members, order },
                "{ranks} ranks, {len} bytes"
            );
        }
    }
    order
}

#[test]
fn every_rank_combines_every_input_in_one_order_whatever_the_length() {
    for ranks in (1..=25).chain([48, 63, 64]) {
        let lengths = [1, 16 << 10, (24 << 10) + 2, 48 << 10, (48 << 10) + 2, 100_001, 256 << 10];
        let orders = lengths.map(|len| check(ranks, len));
        assert!(orders.iter().all(|&order| order == orders[0]), "{ranks} ranks");
    }
}

#[test]
fn a_thousand_ranks_have_a_dozen_peers_at_most() {
    for ranks in [768, 1023, 1024, 1025] {
        check(ranks, 20_000);
        assert!((0..ranks).all(|rank| peers(rank, ranks).len() <= ranks.ilog2() as usize + 1));
    }
}

/// The KiB in each message that the last rank sends.
fn sent(ranks: usize, kib: usize) -> Vec<usize> {
    let mut steps = Vec::new();
    all_reduce(ranks - 1, ranks, kib << 10, &mut steps);
    steps.retain(|step| matches!(step, Step::Send(_)));
    steps.iter().map(|step| step.len() >> 10).collect()
}

#[test]
fn a_range_is_halved_only_while_that_saves_more_than_a_message() {
    assert_eq!(sent(2, 256), [256]);
    assert_eq!(sent(3, 96), [96, 96]);
    assert_eq!(sent(4, 32), [32, 32]);
    assert_eq!(sent(4, 64), [32, 32, 32]);
    assert_eq!(sent(6, 64), [32, 32, 32, 32]);
    assert_eq!(sent(8, 16), [16, 16, 16]);
    assert_eq!(sent(8, 192), [96, 24, 24, 24, 24, 24, 24, 96]);
}

#[test]
fn a_message_is_cut_in_two_only_if_neither_half_then_needs_a_credit() {
    assert_eq!([32, 34, 64, 66].map(|kib| sent(2, kib)), [&[32][..], &[17, 17], &[32, 32], &[66]]);
    assert_eq!(sent(8, 128), [32; 7]);
}
