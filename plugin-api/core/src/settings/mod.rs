//! Settings: declared once with [`settings!`](crate::settings!), read from a snapshot of the
//! environment, and documented from the same declaration.

mod names;
mod protocols;
mod values;

pub use names::{NameFilter, NamePattern};
pub use protocols::{Protocols, nccl_integer};
pub use values::{Bytes, Count, PortRange, Value};

use crate::{Report, Result, Verdict, error};
use std::collections::BTreeMap;

/// A snapshot of the environment. Taking it once keeps us clear of other threads' `setenv`.
#[derive(Clone, Debug, Default)]
pub struct Env(BTreeMap<String, String>);

impl Env {
    /// The process's environment, now.
    pub fn capture() -> Self {
        let text = |raw: std::ffi::OsString| raw.to_string_lossy().into_owned();
        Self(std::env::vars_os().map(|(name, value)| (text(name), text(value))).collect())
    }

    /// The same snapshot with one variable set.
    #[must_use]
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.0.insert(name.to_owned(), value.to_string());
        self
    }

    /// A variable's value, less the spaces, quotes and carriage return that settings files leave
    /// around it. An empty value counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.0.get(name)?;
        let value = value.trim_matches(|c: char| c.is_whitespace() || c == '"' || c == '\'');
        (!value.is_empty()).then_some(value)
    }

    /// A variable's value as NCCL and libfabric read it, with nothing stripped, unless it is empty.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Whether a variable exists, even with an empty value.
    pub fn contains(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Parses the variable `name`, or `default` when it is unset.
    pub fn read<T: Value>(&self, name: &str, default: &str) -> Result<T> {
        let text = self.get(name).unwrap_or(default);
        T::parse(text)
            .ok_or_else(|| error!(Usage, "{name}={text} is not valid: expected {}", T::expected()))
    }

    /// Warns about each `WEFT_` variable that none of `known` declares.
    pub fn report_unknown(&self, known: &[&Declaration], report: &mut Report) {
        for name in self.0.keys() {
            // A settings file can leave a byte-order mark or spaces in a name.
            let meant = name.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_uppercase();
            if !meant.starts_with("WEFT_") || known.iter().any(|known| known.name == name) {
                continue;
            }
            let finding =
                report.add(Verdict::Warning, name, "this is not a setting, and is ignored");
            match known.iter().min_by_key(|known| strsim::levenshtein(known.name, &meant)) {
                Some(near) if strsim::levenshtein(near.name, &meant) <= 3 => {
                    finding.remedy(format!("did you mean exactly {}?", near.name));
                }
                _ => finding.remedy("`weft doctor` lists the settings"),
            }
        }
    }
}

/// One setting, as the manual and `weft doctor` show it.
#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    /// The environment variable.
    pub name: &'static str,
    /// The value used when it is unset. Empty means none.
    pub default: &'static str,
    /// What it does.
    pub help: &'static str,
    /// Describes the valid values.
    pub expected: fn() -> String,
    /// Fails if its value is not one of them.
    pub check: fn(&Env) -> Result<()>,
}

/// Declares a struct of settings, with `DECLARED` to list them and `read` to parse them.
///
/// ```
/// use weft_core::{Env, settings, settings::Bytes};
///
/// settings! {
///     /// The settings of the Acme fabric.
///     pub struct Acme {
///         /// The size of each queue.
///         queue: Bytes<4096, { 1 << 30 }> = ("WEFT_ACME_QUEUE", "1MiB"),
///     }
/// }
/// let env = Env::default().with("WEFT_ACME_QUEUE", " '4m'\r");
/// assert_eq!(Acme::read(&env)?.queue.0, 4 << 20);
/// # Ok::<(), weft_core::Error>(())
/// ```
#[macro_export]
macro_rules! settings {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $settings:ident {
            $($(#[doc = $help:literal])+ $field:ident: $type:ty = ($name:literal, $default:literal),)+
        }
    ) => {
        $(#[$attribute])*
        $visibility struct $settings {
            $($(#[doc = $help])+ pub $field: $type,)+
        }

        impl $settings {
            /// Each setting's name, default and help.
            pub const DECLARED: &'static [$crate::settings::Declaration] = &[$(
                $crate::settings::Declaration {
                    name: $name,
                    default: $default,
                    help: concat!($($help),+).trim_ascii(),
                    expected: <$type as $crate::settings::Value>::expected,
                    check: |env| env.read::<$type>($name, $default).map(drop),
                }
            ),+];

            /// Parses every setting. A bad value fails, naming the variable and the valid choices.
            pub fn read(env: &$crate::Env) -> $crate::Result<Self> {
                Ok(Self { $($field: env.read($name, $default)?,)+ })
            }
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    settings! {
        struct Sample {
            /// How many.
            count: Count<1, 8> = ("WEFT_COUNT", "2"),
        }
    }

    #[test]
    fn a_bad_value_names_the_variable_the_value_and_the_choices() {
        let error = Sample::read(&Env::default().with("WEFT_COUNT", "9")).err().unwrap();
        assert_eq!(error.to_string(), "WEFT_COUNT=9 is not valid: expected a number from 1 to 8");
    }

    #[test]
    fn an_empty_value_is_the_default() {
        assert_eq!(Sample::read(&Env::default().with("WEFT_COUNT", "\"\"\r")).unwrap().count.0, 2);
    }

    #[test]
    fn misspelt_names_are_reported_with_the_nearest_setting() {
        for name in ["WEFT_CUONT", "weft_count", "WEFT_COUNT ", "\u{feff}WEFT_COUNT"] {
            let env = Env::default().with(name, 1).with("WEFT_COUNT", 1).with("OTHER", 1);
            let mut report = Report::default();
            env.report_unknown(&[&Sample::DECLARED[0]], &mut report);
            let [finding] = report.findings() else { panic!("{name}: {report:?}") };
            assert_eq!(finding.remedy.as_deref(), Some("did you mean exactly WEFT_COUNT?"));
        }
    }
}
