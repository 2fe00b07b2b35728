package dev.clmlc;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.BitSet;
import java.util.Collections;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;

/**
 * Encodes a prompt so that only the template writes control tokens. A tokenizer finds them in any
 * text, so one that a message spells is cut in two, and the parts are encoded apart.
 */
final class PromptEncoder {
    /** SentencePiece puts a space before a text. Behind one of these, it lands on the lead. */
    private static final String[] LEADS = {"\n", "1"};

    private final Tokenizer tokenizer;
    private final Map<String, Integer> controls;
    private final BitSet initials = new BitSet();
    private final Set<Integer> lengths = new TreeSet<>(Collections.<Integer>reverseOrder());

    /** Without the unknown token, which any rare character may become. */
    private final Set<Integer> guarded;

    PromptEncoder(Tokenizer tokenizer, TurnMarkers markers, int context) {
        this.tokenizer = tokenizer;
        controls = markers.getControlTokens();
        for (String control : controls.keySet()) {
            initials.set(control.charAt(0));
            lengths.add(control.length());
        }
        guarded = new HashSet<>(controls.values());
        for (int id : Fields.ids(markers.fields.optional("unknown"))) guarded.remove(id);
        checkTokenizer(markers.fields, context);
    }

    private void checkTokenizer(Fields fields, int context) {
        String sample = fields.required("sample");
        int[] expected = Fields.ids(fields.required("sample_ids"));
        if (tokenizer.encode("").length > 0) {
            throw ClmlcException.argument(
                    "The tokenizer adds tokens of its own. Turn off its special tokens and its"
                            + " padding.");
        }
        if (!Arrays.equals(tokenizer.encode(sample), expected)) {
            throw ClmlcException.argument(
                    "The tokenizer does not give this model's ids. Make it from the model's"
                            + " getTokenizerFile(), with no truncation and no change of case.");
        }
        if (!fields.required("sample_decoded").equals(tokenizer.decode(expected))) {
            throw ClmlcException.argument(
                    "The tokenizer does not decode as this model's does. Have it skip special"
                            + " tokens.");
        }
        // A cut beyond the context is harmless, since such a prompt is refused anyway.
        StringBuilder tooLong = new StringBuilder(sample);
        for (long ids = 0; ids < 2L * context; ids += Math.max(expected.length, 1)) {
            tooLong.append(sample);
        }
        int count = tokenizer.encode(tooLong.toString()).length;
        if (count <= context) {
            throw ClmlcException.argument(
                    "The tokenizer cuts a text off after "
                            + count
                            + " tokens. Turn off its truncation.");
        }
    }

    int[] encode(TurnMarkers.Rendering prompt) {
        String text = prompt.text.toString();
        List<Integer> written = new ArrayList<>(), ids = new ArrayList<>();
        BitSet cuts = new BitSet();
        for (int start = 0, passed = 0; start < text.length(); start++) {
            if (!initials.get(text.charAt(start))) continue;
            int message = prompt.fromMessages.nextSetBit(start);
            for (int length : lengths) {
                int end = start + length;
                Integer id = end > text.length() ? null : controls.get(text.substring(start, end));
                if (id == null || start < passed) continue;
                if (message >= 0 && message < end) {
                    cuts.set(cut(text, start, end));
                } else {
                    if (guarded.contains(id)) written.add(id);
                    passed = end;
                }
            }
        }
        cuts.set(text.length());
        for (int start = 0, end; (end = cuts.nextSetBit(start + 1)) >= 0; start = end) {
            String part = text.substring(start, end);
            for (int id : start == 0 ? tokenizer.encode(part) : continuation(part)) ids.add(id);
        }
        checkControls(ids, written);
        return array(ids);
    }

    /** At the end of a word if there is one, since most tokenizers join nothing across that. */
    private static int cut(String text, int start, int end) {
        for (int i = end - 1; i > start; i--) {
            boolean endsWord =
                    Character.isLetterOrDigit(text.charAt(i - 1))
                            && !Character.isLetterOrDigit(text.charAt(i));
            if (endsWord) return i;
        }
        return text.offsetByCodePoints(start, 1);
    }

    private int[] continuation(String part) {
        for (String lead : LEADS) {
            int[] dropped = tokenizer.encode(lead), ids = tokenizer.encode(lead + part);
            if (ids.length >= dropped.length
                    && Arrays.equals(Arrays.copyOf(ids, dropped.length), dropped)) {
                return Arrays.copyOfRange(ids, dropped.length, ids.length);
            }
        }
        return tokenizer.encode(part);
    }

    private void checkControls(List<Integer> ids, List<Integer> written) {
        List<Integer> found = new ArrayList<>(ids);
        found.retainAll(guarded);
        if (found.equals(written)) return;
        int first = 0;
        while (first < Math.min(found.size(), written.size())
                && found.get(first).equals(written.get(first))) first++;
        throw ClmlcException.argument(
                "The tokenizer gave "
                        + name(found, first)
                        + " where the chat template has "
                        + name(written, first)
                        + ". Remove from the messages what it takes for a control token, and"
                        + " check that it does not truncate.");
    }

    private String name(List<Integer> ids, int index) {
        for (Map.Entry<String, Integer> control : controls.entrySet()) {
            if (index < ids.size() && control.getValue().equals(ids.get(index))) {
                return control.getKey();
            }
        }
        return "no more control tokens";
    }

    static int[] array(List<Integer> ids) {
        int[] array = new int[ids.size()];
        for (int i = 0; i < array.length; i++) array[i] = ids.get(i);
        return array;
    }
}
