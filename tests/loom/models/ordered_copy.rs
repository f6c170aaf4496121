//! `copy_in_order`, beside a GPU that polls the buffer.

use super::race;
use crate::explore::{check_all, require};
use crate::ordered_copy::copy_in_order;
use loom::sync::atomic::AtomicBool;
use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use weft_core::LINE;

#[repr(align(128))]
struct Line([u8; LINE]);

/// The addresses of a byte of data and of a byte of its flag, and whether the GPU sees them stored.
struct Watch {
    data: (usize, AtomicBool),
    flag: (usize, AtomicBool),
}

thread_local!(static WATCH: RefCell<Option<Rc<Watch>>> = RefCell::default());

/// Shows the GPU one plain store. It is seen whole or not at all, and has no order with any other.
pub fn on_store(addresses: Range<usize>) {
    let watch = WATCH.with_borrow(Clone::clone).expect("the model has set it");
    let has_data = addresses.contains(&watch.data.0);
    if has_data {
        watch.data.1.store(true, Relaxed);
    }
    if addresses.contains(&watch.flag.0) {
        watch.flag.1.store(true, if has_data { Release } else { Relaxed });
    }
}

/// A line arrives in two parts that meet at `cut`.
fn model(cut: usize, data: usize, flag: usize) {
    let mut line = Line([0; LINE]);
    let start = line.0.as_mut_ptr();
    let byte = |offset| (start.addr() + offset, AtomicBool::new(false));
    let watch = Rc::new(Watch { data: byte(data), flag: byte(flag) });
    WATCH.set(Some(Rc::clone(&watch)));
    // SAFETY: the two parts make up the line, which outlives the race.
    let fill = move |_: &_| unsafe {
        copy_in_order(&[1; LINE][..cut], start);
        copy_in_order(&[1; LINE][cut..], start.add(cut));
    };
    let poll = |watch: &Rc<Watch>| watch.flag.1.load(Acquire) && !watch.data.1.load(Relaxed);
    let (_, (), is_torn) = race(watch, fill, poll);
    require(!is_torn, format_args!("cut at {cut}, byte {data} is visible before byte {flag}"));
    assert_eq!(line.0, [1; LINE]);
}

#[test]
fn no_flag_is_visible_before_its_data_wherever_a_line_is_cut() {
    // LL has a flag in the upper half of each word, and LL128 one in the last word of each line.
    let (ll, ll128) = ([(0, 4), (3, 4), (123, 127)], [(0, 120), (119, 120), (119, 127)]);
    check_all(|| {
        for (data, flag) in [ll, ll128].concat() {
            (0..=LINE).for_each(|cut| loom::model(move || model(cut, data, flag)));
        }
    });
}
