//! The cases, by what they break.

use crate::subject::Subject;
use std::cell::RefCell;

/// Declares a module's cases. Each is a name, and a function of the subject.
macro_rules! cases {
    ($($name:ident: $run:expr,)+) => {
        pub static CASES: &[super::Case] = &[$(super::Case { name: stringify!($name), run: $run }),+];
    };
}

mod addressing;
mod corruption;
mod firewalls;
mod flows;
mod memory;
mod paths;
mod peers;
mod sick_rails;

/// Why a transport cannot run a case.
pub type Skip = &'static str;
pub type Outcome = Result<(), Skip>;

pub struct Case {
    pub name: &'static str,
    run: fn(&Subject) -> Outcome,
}

thread_local!(static CURRENT: RefCell<String> = const { RefCell::new(String::new()) });

impl Case {
    pub fn name_on(&self, subject: &Subject) -> String {
        format!("{}::{}", subject.name, self.name)
    }

    /// A failure is a panic.
    pub fn run(&self, subject: &Subject) -> Outcome {
        CURRENT.set(self.name_on(subject));
        subject.check_runnable(self.name).and_then(|()| (self.run)(subject))
    }
}

/// The name of this thread's case.
pub fn current() -> String {
    CURRENT.with_borrow(String::clone)
}

pub fn all() -> impl Iterator<Item = &'static Case> {
    static MIX: &[Case] = &[Case { name: "mix", run: crate::mix::run }];
    [
        MIX,
        flows::CASES,
        corruption::CASES,
        paths::CASES,
        sick_rails::CASES,
        peers::CASES,
        memory::CASES,
        addressing::CASES,
        firewalls::CASES,
    ]
    .into_iter()
    .flatten()
}
