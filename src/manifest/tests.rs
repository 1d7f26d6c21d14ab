use serde_json::json;

use super::{Remark, documents, parse};

#[test]
fn every_way_to_save_an_object_gives_the_same_one() {
    let object = json!({"apiVersion": "v1", "kind": "Thing", "spec": {"mode": 420, "size": 3, "tty": true}});
    let yaml = "apiVersion: v1\nkind: Thing\nspec:\n  mode: 420\n  size: 3\n  tty: true\n";
    let cases = [
        ("plain", yaml.to_owned()),
        ("CRLF and a byte-order mark", format!("\u{feff}{}", yaml.replace('\n', "\r\n"))),
        ("comments and empty documents", format!("# top\n---\n---\n{yaml}# end\n---\n# nothing\n...\n")),
        ("YAML 1.1", yaml.replace("420", "0644").replace("true", "yes").replace('3', "3.0")),
        ("a merge key", yaml.replace("  mode: 420\n", "  <<: &base {mode: 420, size: 1}\n")),
        ("JSON with tabs", format!("\u{feff}{object:#}").replace("  ", "\t")),
        ("a List", json!({"kind": "List", "items": [object]}).to_string()),
        ("nested Lists", json!({"kind": "List", "items": [{"kind": "List", "items": [object]}]}).to_string()),
        (
            "a typed List",
            json!({"apiVersion": "v1", "kind": "ThingList", "items": [{"spec": object["spec"]}]}).to_string(),
        ),
        ("beside an empty List", format!("kind: List\nitems:\n---\n{yaml}")),
    ];
    for (name, text) in cases {
        assert_eq!(parse(&text).unwrap(), std::slice::from_ref(&object), "{name}");
    }
}

#[test]
fn a_field_is_found_on_its_line_or_else_on_that_of_what_holds_it() {
    let text = "kind: A\n---\nkind: List\nitems:\n- kind: B\n  base: &base\n    x: 1\n  spec:\n    <<: *base\n    a.b/c: 1\n    a:\n    - one\n    - two: 2\n      three: 3\n";
    let document = &documents("f", text).unwrap()[1];
    let cases = [
        ("", 5),
        ("spec", 8),
        ("spec.x", 7),
        ("spec.a.b/c", 10),
        ("spec.a[1].three", 14),
        ("spec.a[1].four", 13),
        ("spec.a[9]", 11),
    ];
    for (field, line) in cases {
        assert_eq!(document.findings([Remark::new(field, "")])[0].line, Some(line), "{field}");
    }
    assert_eq!(document.findings([Remark::new("spec", "two\nlines")])[0].to_string(), "f:8: B: spec: two\\nlines");
}

#[test]
fn what_cannot_be_read_is_refused_with_its_cause() {
    let level = |n: usize| format!("l{n}: &l{n} [{}]\n", vec![format!("*l{}", n - 1); 10].join(","));
    let cases = [
        ("a: 1\nb: [\n".to_owned(), "f:"),
        ("a: 1\na: 2\n".to_owned(), "f:2: duplicate"),
        ("a: 1\nb: .inf\n".to_owned(), "f:2: "),
        ("a: *absent\n".to_owned(), "f:1: "),
        (format!("l0: &l0 x\n{}", (1..10).map(level).collect::<String>()), "aliases stand for more than 250000 values"),
        (format!("a: &a {}\nb: [{}]", "x".repeat(1 << 20), "*a,".repeat(100)), "aliases make it larger than 64 MiB"),
        (format!("a: &a x\nb: [{}]", "*a,".repeat(50_001)), "more than 50000 aliases"),
        (format!("{}{}", "[".repeat(65), "]".repeat(65)), "nests more than 64 deep"),
    ];
    for (text, cause) in cases {
        // The stack of a main thread, where files are read. Unoptimized, the deepest nesting outgrows a test's.
        let reader = std::thread::Builder::new().stack_size(8 << 20).spawn(move || documents("f", &text).err());
        let refusal = reader.unwrap().join().unwrap().unwrap().to_string();
        assert!(refusal.contains(cause), "{cause} is not in: {refusal}");
    }
}

#[test]
fn json_objects_may_follow_one_another() {
    let documents =
        documents("f", "\u{feff}{\"kind\": \"A\"}\r\n\r\n{\n\"kind\": \"B\"\n}\n{\"kind\": \"C\"}\n").unwrap();
    let kinds = documents.iter().map(|it| it.findings([Remark::new("kind", "")])[0].to_string());
    assert_eq!(kinds.collect::<Vec<_>>(), ["f:1: A: kind", "f:4: B: kind", "f:6: C: kind"]);
}

#[test]
fn a_file_may_hold_thousands_of_documents() {
    assert_eq!(parse(&"kind: A\n---\n".repeat(3000)).unwrap().len(), 3000);
}

/// `e2e/control_plane/files.rs` holds many more against kubectl itself.
#[test]
fn only_kubectls_spellings_are_booleans_and_numbers() {
    let text = "é: [1234e567, nO, tRue, oN, .iNf, No, 0X1F, 1__0, !!str on, 'on', &a 010, *a]\non: 1\n";
    let values = json!(["1234e567", "nO", "tRue", "oN", ".iNf", false, 31, 10, "on", "on", 8, 8]);
    assert_eq!(parse(text).unwrap(), [json!({"é": values, "true": 1})]);
}
