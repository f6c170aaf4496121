//! The cases, a module for each part of the contract.

mod connecting;
mod interface;
mod lifetime;
mod matching;
mod memory;
mod messages;
mod teardown;

use crate::rig::{Checked, Rig};
use crate::{Case, Grade};

/// Every case, in the order to run them.
pub fn cases() -> impl Iterator<Item = &'static Case> {
    let parts = [
        connecting::CASES,
        messages::CASES,
        matching::CASES,
        memory::CASES,
        interface::CASES,
        teardown::CASES,
        lifetime::CASES,
    ];
    parts.into_iter().flatten()
}

type Body = fn(&Rig<'_>) -> Checked;
type Text = &'static str;

const fn required(name: Text, body: Body, summary: Text, consequence: Text) -> Case {
    let grade = Grade::Required;
    Case { name, grade, summary, consequence, is_foundation: false, needs_own_process: false, body }
}

const fn robust(name: Text, body: Body, summary: Text, consequence: Text) -> Case {
    Case { grade: Grade::Robust, ..required(name, body, summary, consequence) }
}

impl Case {
    const fn foundation(self) -> Self {
        Self { is_foundation: true, ..self }
    }

    const fn in_own_process(self) -> Self {
        Self { needs_own_process: true, ..self }
    }
}
