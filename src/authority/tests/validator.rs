//! Checks a value against the part of JSON Schema that `schemars` writes. Any other keyword fails the test.
//!
//! It is stricter than the standard in one way: a field that no schema describes is a fault.

use std::collections::BTreeSet;

use serde_json::Value;

/// Says where `value` first departs from the schema `root`.
pub(super) fn validate(root: &Value, value: &Value) -> Result<(), String> {
    check_whole(root, root, value, "$")
}

fn check_whole(root: &Value, schema: &Value, value: &Value, at: &str) -> Result<(), String> {
    let described = check(root, schema, value, at)?;
    match field_names(value).difference(&described).next() {
        Some(field) => Err(format!("{at}.{field} is not described")),
        None => Ok(()),
    }
}

fn field_names(value: &Value) -> BTreeSet<String> {
    value.as_object().into_iter().flat_map(|object| object.keys().cloned()).collect()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn has_type(value: &Value, name: &Value) -> bool {
    match name.as_str() {
        Some("null") => value.is_null(),
        Some("boolean") => value.is_boolean(),
        Some("integer") => value.is_i64() || value.is_u64(),
        Some("string") => value.is_string(),
        Some("array") => value.is_array(),
        Some("object") => value.is_object(),
        _ => items(name).iter().any(|name| has_type(value, name)),
    }
}

/// Gives the fields of `value` that the schema describes. Flattened types each describe some of one object's fields.
fn check(root: &Value, schema: &Value, value: &Value, at: &str) -> Result<BTreeSet<String>, String> {
    let mut keywords = schema.as_object().cloned().unwrap_or_default();
    let notes = ["$schema", "$defs", "title", "description", "default", "format"];
    keywords.retain(|keyword, _| !notes.contains(&keyword.as_str()));
    if keywords.is_empty() {
        return if *schema == false { Err(format!("{at} is not allowed")) } else { Ok(field_names(value)) };
    }
    let mut described = BTreeSet::new();
    for (keyword, rule) in &keywords {
        let holds = match keyword.as_str() {
            "type" => has_type(value, rule),
            "const" => value == rule,
            "enum" => items(rule).contains(value),
            "minimum" => value.as_f64().is_none_or(|number| Some(number) >= rule.as_f64()),
            "maximum" => value.as_f64().is_none_or(|number| Some(number) <= rule.as_f64()),
            "minItems" => !value.is_array() || Some(items(value).len() as u64) >= rule.as_u64(),
            "maxItems" => Some(items(value).len() as u64) <= rule.as_u64(),
            "uniqueItems" => {
                items(value).iter().map(Value::to_string).collect::<BTreeSet<_>>().len() == items(value).len()
            }
            "pattern" => {
                value.as_str().is_none_or(|text| regex::Regex::new(rule.as_str().unwrap()).unwrap().is_match(text))
            }
            "required" => {
                !value.is_object() || items(rule).iter().all(|field| value.get(field.as_str().unwrap()).is_some())
            }
            "$ref" => {
                described.extend(check(root, root.pointer(&rule.as_str().unwrap()[1..]).unwrap(), value, at)?);
                true
            }
            "properties" => {
                for field in field_names(value).intersection(&field_names(rule)) {
                    check_whole(root, &rule[field], &value[field], &format!("{at}.{field}"))?;
                    described.insert(field.clone());
                }
                true
            }
            "additionalProperties" => {
                for field in field_names(value).difference(&field_names(&schema["properties"])) {
                    check_whole(root, rule, &value[field], &format!("{at}.{field}"))?;
                    described.insert(field.clone());
                }
                true
            }
            "items" | "prefixItems" => {
                for (index, item) in items(value).iter().enumerate() {
                    let rule = if keyword == "items" { rule } else { &rule[index] };
                    check_whole(root, rule, item, &format!("{at}[{index}]"))?;
                }
                true
            }
            "anyOf" | "oneOf" => {
                let outcomes: Vec<_> = items(rule).iter().map(|choice| check(root, choice, value, at)).collect();
                let matches = outcomes.iter().flatten().count();
                if matches == 0 || (matches > 1 && keyword == "oneOf") {
                    return Err(format!("{at} matches {matches} choices of `{keyword}`: {outcomes:?}"));
                }
                described.extend(outcomes.into_iter().flatten().flatten());
                true
            }
            other => panic!("the schema uses `{other}`, which this does not know"),
        };
        if !holds {
            return Err(format!("{at} is {value}, which breaks `{keyword}: {rule}`"));
        }
    }
    Ok(described)
}
