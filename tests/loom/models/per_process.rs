//! The first use of a static in a forked child, by two threads at once.

use super::race;
use crate::explore::{check, require};
use crate::per_process::PerProcess;
use loom::sync::atomic::AtomicBool;
use std::cell::Cell;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

thread_local!(static FORKS: Cell<u32> = Cell::default());

/// Stands in for the product's, which only a real fork changes.
#[derive(Clone, Copy)]
pub struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(FORKS.get())
    }

    pub fn is_current(self) -> bool {
        self.0 == FORKS.get()
    }
}

#[test]
fn both_threads_get_the_same_finished_value() {
    fn create() -> AtomicBool {
        let is_finished = AtomicBool::new(false);
        is_finished.store(true, Relaxed);
        is_finished
    }
    fn get(value: &PerProcess<AtomicBool>) -> (usize, bool) {
        let value = value.get();
        (ptr::from_ref(value).addr(), value.load(Relaxed))
    }
    check(|| {
        let value = PerProcess::new(create);
        let (parents, _) = get(&value);
        FORKS.set(FORKS.get() + 1);
        let (_, one, other) = race(value, get, get);
        require(one == other && one.1 && one.0 != parents, "both have the child's finished value");
    });
}
