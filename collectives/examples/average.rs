//! Averages a vector over the ranks of a job: `mpirun -n 4 target/debug/examples/average`.

#![allow(clippy::print_stdout)]

use weft_collectives::{Communicator, Launch, Operator};
use weft_core::{Env, Report, Result};

fn main() -> Result<()> {
    let env = Env::capture();
    let transport = weft_bundle::open(&env, &mut Report::default())?;
    let mut job = Communicator::new(transport, Launch::from_env(&env)?)?;

    let mut gradients = vec![job.rank() as f32; 1 << 20];
    job.all_reduce(&mut gradients, Operator::Average)?;

    if job.rank() == 0 {
        println!("the average of {} ranks is {}", job.ranks(), gradients[0]);
    }
    Ok(())
}
