package dev.clmlc;

import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** The keys and values of the attachment "turn_markers". A key may repeat. */
final class Fields {
    private final Map<String, List<String>> values = new HashMap<>();

    private Fields() {}

    Fields(byte[] attachment) {
        String[] texts = Native.text(attachment).split("\0", -1);
        if (texts.length % 2 == 0 || !texts[texts.length - 1].isEmpty()) throw damaged();
        for (int i = 0; i + 1 < texts.length; i += 2) {
            if (!values.containsKey(texts[i])) values.put(texts[i], new ArrayList<String>());
            values.get(texts[i]).add(texts[i + 1]);
        }
    }

    static ClmlcException damaged() {
        return new ClmlcException(
                ClmlcException.Kind.ARTIFACT,
                "The model's turn markers are damaged. Compile it again.");
    }

    /** Those whose keys start so, without that start. Null if there are none. */
    Fields under(String prefix) {
        Fields part = new Fields();
        for (Map.Entry<String, List<String>> entry : values.entrySet()) {
            if (entry.getKey().startsWith(prefix)) {
                part.values.put(entry.getKey().substring(prefix.length()), entry.getValue());
            }
        }
        return part.values.isEmpty() ? null : part;
    }

    List<String> all(String key) {
        return values.containsKey(key) ? values.get(key) : Collections.<String>emptyList();
    }

    String optional(String key) {
        return values.containsKey(key) ? values.get(key).get(0) : null;
    }

    String required(String key) {
        if (!values.containsKey(key)) throw damaged();
        return optional(key);
    }

    /** Of ids with spaces between them. */
    static int[] ids(String value) {
        String[] words = value == null || value.isEmpty() ? new String[0] : value.split(" ");
        int[] ids = new int[words.length];
        try {
            for (int i = 0; i < ids.length; i++) ids[i] = Integer.parseInt(words[i]);
        } catch (NumberFormatException error) {
            throw damaged();
        }
        return ids;
    }
}
