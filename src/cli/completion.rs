//! Completion of commands and flags, in a shell and behind kubectl.

use clap::{Arg, CommandFactory};
use clap_complete::Shell;

use super::Cli;

pub fn script(shell: Shell) -> String {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "flattop", &mut script);
    String::from_utf8_lossy(&script).into()
}

/// What may stand for the last of `words`, one a line, and then whether kubectl should offer files.
pub fn for_kubectl(words: &[String]) -> String {
    const FILES: &str = ":0";
    const NO_FILES: &str = ":4";
    let mut root = Cli::command();
    root.build();
    let (typed, before) = words.split_last().map_or(("", words), |(typed, before)| (typed, before));
    let command = before.iter().fold(&root, |command, word| command.find_subcommand(word).unwrap_or(command));
    let flags = || command.get_arguments().filter(|flag| !flag.is_hide_set());
    let long = |flag: &Arg| flag.get_long().map(|long| format!("--{long}"));
    let awaits_a_value = |flag: &&Arg| {
        let spellings = [long(flag), flag.get_short().map(|short| format!("-{short}"))];
        flag.get_action().takes_values() && spellings.iter().flatten().any(|spelling| Some(spelling) == before.last())
    };
    let mut candidates: Vec<String> = match flags().find(awaits_a_value) {
        Some(flag) => flag.get_possible_values().iter().map(|value| value.get_name().into()).collect(),
        None if typed.starts_with('-') => flags().filter_map(long).collect(),
        None => command.get_subcommands().filter(|it| !it.is_hide_set()).map(|it| it.get_name().into()).collect(),
    };
    let directive = if candidates.is_empty() { FILES } else { NO_FILES };
    candidates.retain(|candidate| candidate.starts_with(typed));
    candidates.push(directive.into());
    candidates.join("\n")
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;

    #[test]
    fn every_shell_gets_every_command() {
        Cli::command().debug_assert();
        for shell in Shell::value_variants() {
            assert!(["promote", "all-namespaces"].iter().all(|word| script(*shell).contains(word)), "{shell}");
        }
    }

    #[test]
    fn kubectl_is_told_what_can_follow() {
        let cases = [
            ("rollo", "rollout :4"),
            ("rollout re", "resume restart :4"),
            ("rollout undo arena --to", "--to-revision :4"),
            ("status -o ", "json yaml :4"),
            ("status --kubeconfig ", ":0"),
            ("crd", ":4"),
        ];
        for (line, expected) in cases {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            assert_eq!(for_kubectl(&words).replace('\n', " "), expected);
        }
    }
}
