//! The suite, run in process as a transport's own tests would run it.

use weft_conformance::{Options, Outcome, Subject, cases};
use weft_core::{Env, Report};
use weft_engine::Engine;
use weft_sim::Sim;

#[test]
fn the_engine_conforms_over_the_in_memory_fabric() {
    let open = || Ok(Box::new(Engine::<Sim>::open(&Env::default(), &mut Report::default())?) as _);
    let mut options = Options::default();
    options.max_bytes = 1 << 20;
    for case in cases().filter(|case| !case.needs_own_process) {
        match case.run(&Subject::linked(&open), &options, &|_step| {}) {
            Outcome::Passed => {}
            Outcome::Skipped(reason) if reason.contains("C interface") => {}
            outcome => panic!("{}: {outcome:?}", case.name),
        }
    }
}
